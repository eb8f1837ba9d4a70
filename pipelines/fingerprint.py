"""Resolve the settings, and hash the installed code that each stage runs."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("fingerprint")
