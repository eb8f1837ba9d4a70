"""Select the adapter that does better on validation data, or the only one."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("choose_adapter")
