"""Check the data and the targets. A failed check stops the pipeline here."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("validate")
