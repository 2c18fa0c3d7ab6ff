"""`require_training`, where `models.py` still looks for it."""

from polyvote.app.api.training import require_training as require_training
