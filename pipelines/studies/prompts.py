"""Train with each candidate prompt, and choose among them on validation data."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("studies/prompts")
