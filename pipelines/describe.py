"""Describe the images with each readout."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("describe")
