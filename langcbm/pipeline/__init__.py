"""A training project: its creation and upgrade, its stages, and MLflow tracking."""
