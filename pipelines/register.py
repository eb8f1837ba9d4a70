"""Register each content once, write its card, and make it `candidate` if it passes the gate."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("register")
