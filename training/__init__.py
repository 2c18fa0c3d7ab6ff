"""Makes ensemble members from labelled images. `datasets` and `optimize` need no torch."""
