"""Measures an ensemble and its members on labelled images."""
