"""Runs `langcbm` in this process, and reads what it writes."""

import csv
from pathlib import Path

from typer.testing import CliRunner

from langcbm.cli import app

TOLERANCE = 0.002
"""Processors round float32 differently, and some outputs are rounded to three decimals."""


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.output


def score_inbox(output_path, *options):
    """One of the nine inputs is damaged."""
    return run_command(
        "score", "inbox", "--model", "model", "--out", output_path, "--max-failures", 0.2, *options
    )


def read_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
