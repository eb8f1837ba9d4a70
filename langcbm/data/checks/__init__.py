"""Checks of the data and the targets, which run before any training."""
