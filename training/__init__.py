"""Makes ensemble members from labelled images. `datasets` and `optimising` need no torch."""

# Before any module here imports torch, on a Ray worker too: it sets how OpenMP's threads wait.
import polyvote  # noqa: F401
