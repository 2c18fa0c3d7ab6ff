"""The arithmetic on members' probabilities: fusion, calibration, early exit and metrics."""
