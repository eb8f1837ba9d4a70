"""Compare the ways to train LangCBM, as in the paper's Table 2."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("studies/table2")
