"""Compare LangCBM with the baselines, as in the paper's Table 1."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("studies/table1")
