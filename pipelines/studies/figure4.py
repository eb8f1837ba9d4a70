"""Correct the concepts of each training mode in random order, as in the paper's Figure 4."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("studies/figure4")
