"""Write each annotation as sentences, in a new order for each epoch."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("verbalize")
