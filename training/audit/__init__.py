"""Looks at a data set for flaws, without training an ensemble."""
