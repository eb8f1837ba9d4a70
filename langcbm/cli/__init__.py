"""The `langcbm` command. Each command imports what it needs, so that `--help` starts quickly."""

import typer

from langcbm.cli import project, scoring
from langcbm.cli.exits import map_errors_to_exit_codes
from langcbm.runtime import apply_data_umask, configure_garbage_collector

app = typer.Typer(
    help="Image classifiers that a clinician can read and correct.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# A model holds no patient data, and a VLM server often reads it as another user.
_MODEL_COMMANDS = (project.pull, project.convert)

for command in (
    project.init,
    project.upgrade,
    project.promote,
    project.pull,
    scoring.score,
    scoring.serve,
    scoring.review,
    scoring.export,
    project.learn,
    scoring.bench,
    project.ui,
    project.convert,
):
    callback = command if command in _MODEL_COMMANDS else apply_data_umask()(command)
    app.command()(map_errors_to_exit_codes()(callback))


def main() -> None:
    configure_garbage_collector()
    app()
