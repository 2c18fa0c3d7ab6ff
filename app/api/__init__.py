"""The public functions, of which the commands are thin callers."""
