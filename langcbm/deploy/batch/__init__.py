"""Batch scoring, as a job that can be killed and resumed. `run.run_job` is the entry point."""
