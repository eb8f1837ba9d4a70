"""pipelines/run, the scripts and `run_stage`, as DVC calls them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from langcbm import serialization
from langcbm.errors import LangCBMError
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.pipeline import paths
from langcbm.pipeline.init import init_project
from langcbm.project import run_stage
from langcbm.serialization import read_params, read_yaml

RECORD_PATH = Path(f".dvc/tmp/environment-{os.geteuid()}")


def make_environment(directory):
    """Return the `bin` of an environment whose Python prints the environment's name."""
    (directory / "bin").mkdir(parents=True)
    for name in ("python3", "langcbm"):
        (directory / "bin" / name).write_text(f'#!/bin/sh\necho {directory.name} "$@"\n')
        (directory / "bin" / name).chmod(0o700)
    return directory / "bin"


def test_run_script_prefers_the_environment_of_dvc_and_then_falls_back(tmp_path, monkeypatch):
    project, tools = tmp_path / "my project", tmp_path / "tools"
    (project / RECORD_PATH).parent.mkdir(parents=True)
    monkeypatch.chdir(project)
    tools.mkdir()
    for name in ("sh", "id", "cat"):
        (tools / name).symlink_to(shutil.which(name))

    def run_script(*arguments, **variables):
        command = ["sh", PACKAGE_DATA_DIRECTORY / "pipelines/run", "plan", *arguments]
        environment = {"PATH": str(tools), **variables}
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        return process.stdout.strip() if process.returncode == 0 else process.stderr

    assert "Activate that environment, or run its `bin/langcbm upgrade`" in run_script("")
    make_environment(tmp_path / ".venv")
    assert run_script("/usr/bin/make") == ".venv pipelines/plan.py"
    variables = {"PATH": f"{make_environment(tmp_path / 'path')}:{tools}"}
    assert run_script(**variables) == "path pipelines/plan.py"
    variables["VIRTUAL_ENV"] = str(make_environment(tmp_path / "active").parent)
    assert run_script(**variables) == "active pipelines/plan.py"
    launcher = make_environment(tmp_path / "a launcher")
    assert run_script("../a launcher/bin/dvc", **variables) == "a launcher pipelines/plan.py"
    assert run_script(**variables) == "a launcher pipelines/plan.py"  # from the record
    monkeypatch.chdir(tools)  # as in `dvc exp run --temp`
    assert run_script(DVC_ROOT=str(project)) == "a launcher pipelines/plan.py"
    shutil.rmtree(launcher)
    assert run_script(DVC_ROOT=str(project), **variables) == "active pipelines/plan.py"


def test_every_dvc_stage_has_a_script_and_tracks_resolved_settings():
    params = read_params(PACKAGE_DATA_DIRECTORY / paths.PARAMS)
    for pipeline in ("dvc.yaml", "pipelines/studies/dvc.yaml"):
        for stage in read_yaml(PACKAGE_DATA_DIRECTORY / pipeline)["stages"].values():
            name = stage["cmd"].split()[2]
            script = (PACKAGE_DATA_DIRECTORY / paths.SCRIPTS / f"{name}.py").read_text()
            assert re.findall(r"langcbm[\w.]*", script) == ["langcbm.project"]
            assert f'run_stage("{name}")' in script
            for entry in stage.get("params", []):
                for key in entry[paths.RESOLVED_PARAMS.as_posix()]:
                    section, _, setting = key.partition(".")
                    assert setting in params[section] if setting else section in params


def test_run_stage_rejects_unknown_stage_without_traceback(monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(LangCBMError) as raised:
        run_stage("trian")
    sys.excepthook(raised.type, raised.value, raised.tb)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: There is no stage 'trian'. Stages: fingerprint, prepare")


def test_dvc_applies_defaults_tracks_them_and_accepts_overrides(tmp_path, monkeypatch):
    def run_command(*command):
        identity = {"NAME": "Test", "EMAIL": "test@example.org"}
        environment = os.environ | {
            f"GIT_{role}_{field}": value
            for role in ("AUTHOR", "COMMITTER")
            for field, value in identity.items()
        }
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    init_project(tmp_path, preset="lines")
    monkeypatch.chdir(tmp_path)
    paths.PARAMS.write_text("name: a\ndata: {source: lines, train: 4, validation: 4, test: 4}\n")
    run_command("git", "add", "--all")
    run_command("git", "commit", "-m", "Create the project")
    dvc = (sys.executable, "-m", "dvc")
    run_command(*dvc, "exp", "run", "-S", "data.train=6", "verbalize")
    locked = read_yaml(Path("dvc.lock"))["stages"]
    assert locked["prepare"]["params"]["outputs/settings.yaml"]["data"]["train"] == 6
    assert locked["verbalize"]["params"]["outputs/settings.yaml"]["targets"]["epochs"] == 30

    monkeypatch.setitem(serialization._read_default_params()["targets"], "epochs", 31)
    run_stage("fingerprint")
    assert paths.RESOLVED_PARAMS.stat().st_mode & 0o077 == 0
    assert run_command(*dvc, "status", "--json", "prepare", "verbalize").strip() == (
        '{"verbalize": [{"changed deps": {"outputs/settings.yaml": {"targets": "modified"}}}]}'
    )
