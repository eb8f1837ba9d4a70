"""Reward the VLM for each correct concept, unless the mode is `sft`."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("train_grpo")
