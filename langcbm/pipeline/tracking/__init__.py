"""Training runs, registration, promotion and the UI, in MLflow."""

import langcbm.scoring.registry  # noqa: F401  (sets the variables that MLflow reads on import)
