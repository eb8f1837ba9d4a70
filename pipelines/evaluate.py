"""Report on the validation and test splits. Nothing is decided here."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("evaluate")
