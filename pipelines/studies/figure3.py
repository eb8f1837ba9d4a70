"""Measure how far each training mode moves each layer, as in the paper's Figure 3."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("studies/figure3")
