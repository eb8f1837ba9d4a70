"""Score each model's leakage, beside one that is built to leak and one that cannot."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("studies/leakage")
