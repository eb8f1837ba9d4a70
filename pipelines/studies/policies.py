"""Correct LangCBM's concepts under each policy, with experts who sometimes err."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("studies/policies")
