"""The routes, a module for each kind of thing that they serve."""
