"""Correct each model's concepts in random order, as in the paper's Figure 2."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("studies/figure2")
