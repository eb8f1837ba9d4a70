"""Using a trained model: its directory, the Python API and the result table."""
