"""Record whether SFT is enabled, and check the later stages' settings before training."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("plan")
