"""Draw every study's tables and plots on one page."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("studies/report")
