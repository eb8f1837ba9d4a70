"""Calibrate and gate each readout on validation data, and write the model directory."""

from langcbm.project import run_stage

if __name__ == "__main__":
    run_stage("export")
