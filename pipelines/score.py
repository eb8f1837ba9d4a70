"""Score a sample directory with the registered version, as a hospital would."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("score")
