"""What a version is made of: its manifest, ONNX graphs, variants and fitted parts."""
