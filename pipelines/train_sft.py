"""Fine-tune the VLM to describe concepts, unless the mode is `rl`."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("train_sft")
