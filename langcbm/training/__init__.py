"""Fitting the adapter, the classifier and the calibration, and exporting them as one model."""
