"""Build the extractor from the schema and the judgments made during GRPO."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("distil")
