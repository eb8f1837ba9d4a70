"""Train on more and more corrupted annotations, as in the paper's Figure 5."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("studies/figure5")
