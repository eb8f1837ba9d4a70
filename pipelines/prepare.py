"""Read the annotations, hash the images and assign the splits."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("prepare")
