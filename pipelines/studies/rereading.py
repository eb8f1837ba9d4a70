"""Measure whether corrected groups help the VLM to read the others."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("studies/rereading")
