"""Fit the linear classifier on the training images' concepts."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("fit_classifier")
