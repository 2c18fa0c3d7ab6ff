"""Makes ensemble members from labelled images. Only `training.datasets` works without torch."""
