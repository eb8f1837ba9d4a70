"""`langcbm upgrade`, on the project that the first release created and trained."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from langcbm.data.examples import read_examples
from langcbm.errors import LangCBMError
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.hashing import hash_files
from langcbm.pipeline import paths, upgrade
from langcbm.serialization import STUDY_PARAMS_PATH, STUDY_SECTIONS, read_params, read_yaml
from tests.released.commands import run_command

STUDY_PIPELINE = Path("pipelines/studies/dvc.yaml")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:dvc")


@pytest.fixture
def project(site, monkeypatch):
    monkeypatch.chdir(site / "project")
    return site / "project"


@pytest.fixture
def upgrade_files(project):
    """Upgrade without dvc.lock, which saves the time of finding the stale stages."""
    Path("dvc.lock").unlink()
    return lambda: run_command("upgrade")


def append_text(path, text):
    Path(path).write_text(Path(path).read_text() + text)


def is_current(name):
    return Path(name).read_bytes() == (PACKAGE_DATA_DIRECTORY / name).read_bytes()


def hash_project_files():
    names = ("dvc.yaml", "params.yaml")
    return hash_files(paths.SCRIPTS) | {name: Path(name).read_bytes() for name in names}


def run_dvc(*arguments):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "-m", "dvc", *arguments]
    return subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)


def test_dvc_repro_names_the_upgrade_and_runs_after_it(project):
    stopped = run_dvc("repro")
    assert stopped.returncode != 0
    assert "Run `langcbm upgrade`" in stopped.stderr
    assert "Traceback" not in stopped.stderr

    report = run_command("upgrade")
    assert "will rerun: prepare, plan, verbalize, validate, train_sft, train_grpo" in report
    assert "retrains the model" in report
    assert "edited" not in report
    resumed = run_dvc("repro", "verbalize")
    assert resumed.returncode == 0, resumed.stderr
    assert "will rerun: plan, validate, train_sft" in run_command("upgrade")


def test_upgraded_scripts_run_and_keep_the_projects_splits(upgrade_files):
    stored = read_examples(paths.EXAMPLES)
    upgrade_files()
    for script in paths.SCRIPTS.rglob("*.py"):
        runpy.run_path(str(script))  # its imports resolve
    for stage in ("evaluate", "register"):
        runpy.run_path(f"pipelines/{stage}.py", run_name="__main__")
    assert json.loads(paths.REGISTERED.read_text())["version"] == 1

    shutil.rmtree(paths.SAMPLE)
    runpy.run_path("pipelines/prepare.py", run_name="__main__")
    examples = read_examples(paths.EXAMPLES, include_unlabelled=True)
    assert [example for example in examples if not example.confirmed] == stored
    confirmed = [example for example in examples if example.confirmed]
    assert {example.split for example in confirmed} == {"train"}
    assert sorted(list(example.annotation.items()) for example in confirmed) == [
        [("bar", "no")],
        [("bar", "yes")],
        [("spots", ("red", "yellow"))],
    ]


def test_upgrade_keeps_values_and_comments_and_is_idempotent(upgrade_files):
    original = paths.PARAMS.read_text().replace("  seeds: [0]", "  # Ours\n  seeds: [4, 5]")
    paths.PARAMS.write_text(original := f"{original}\n# For our stage\nsite:\n  code: 007\n")
    paths.PARAMS.chmod(0o640)
    params = read_params()

    assert "Added settings at their defaults: gate.min_class_sensitivity" in upgrade_files()
    assert all(map(is_current, upgrade.compute_shipped_checksums().files))
    assert read_params() == params
    assert tuple(read_yaml(STUDY_PARAMS_PATH)) == STUDY_SECTIONS
    assert not read_yaml(paths.PARAMS).keys() & STUDY_SECTIONS
    assert "  # Ours\n  seeds: [4, 5]" in STUDY_PARAMS_PATH.read_text()
    lines = (paths.PARAMS.read_text() + STUDY_PARAMS_PATH.read_text()).splitlines()
    assert set(original.splitlines()) <= set(lines)
    assert paths.PARAMS.stat().st_mode & 0o777 == 0o640

    paths.PARAMS.write_text(paths.PARAMS.read_text().replace("  champion_margin", "  # margin"))
    upgraded = hash_project_files()
    assert upgrade_files().startswith("The project is up to date.")
    assert hash_project_files() == upgraded


def test_upgrade_keeps_edited_files_until_they_are_moved_aside(upgrade_files):
    edited_paths = [Path("dvc.yaml"), Path("pipelines/score.py"), STUDY_PIPELINE]
    for path in edited_paths:
        append_text(path, "# Ours\n")
    crlf_script = Path("pipelines/plan.py")
    crlf_script.write_bytes(crlf_script.read_bytes().replace(b"\n", b"\r\n"))
    for report in (upgrade_files(), upgrade_files()):
        assert all(f"  {path} (new version: " in report for path in edited_paths)
        assert "Move each one aside" in report
    assert all(path.read_text().endswith("# Ours\n") for path in edited_paths)
    assert is_current(crlf_script)
    assert "studies" in read_yaml(paths.PARAMS)  # where the old studies' pipeline reads it
    assert upgrade.needs_upgrade(Path())

    for path in edited_paths:
        path.rename(f"{path}.old")
    assert "Moved baselines, clip, studies" in upgrade_files()
    assert all(map(is_current, edited_paths))
    append_text("dvc.yaml", "# Ours\n")
    assert upgrade_files().startswith("The project is up to date.")
    assert not upgrade.needs_upgrade(Path())


def test_later_release_replaces_and_removes_only_recorded_files(upgrade_files, site, monkeypatch):
    upgrade_files()
    release = site / "release"
    shutil.copytree(PACKAGE_DATA_DIRECTORY / paths.SCRIPTS, release / paths.SCRIPTS)
    for name in ("dvc.yaml", "params.yaml"):
        shutil.copyfile(PACKAGE_DATA_DIRECTORY / name, release / name)
    monkeypatch.setattr(upgrade, "PACKAGE_DATA_DIRECTORY", release)
    for name in ("plan", "score"):
        append_text(release / f"pipelines/{name}.py", "# New\n")
    for name in ("distil", "export"):
        (release / f"pipelines/{name}.py").unlink()
    for name in ("score", "export"):
        append_text(f"pipelines/{name}.py", "# Ours\n")

    assert upgrade.needs_upgrade(Path())
    report = upgrade_files()
    assert "Updated: pipelines/plan.py.\nRemoved: pipelines/distil.py.\n" in report
    assert "  pipelines/score.py (new version: " in report
    assert Path("pipelines/plan.py").read_text().endswith("# New\n")
    assert not Path("pipelines/distil.py").exists()
    for name in ("score", "export"):
        assert Path(f"pipelines/{name}.py").read_text().endswith("# Ours\n")


@pytest.mark.parametrize(
    "failing_name",
    ["params.yaml", "pipelines/plan.py", "pipelines/run", "pipelines/checksums.json"],
)
def test_interrupted_upgrade_is_completed_by_the_next(upgrade_files, monkeypatch, failing_name):
    write_file, params = upgrade._write_file, read_params()

    def write_or_fail(path, content):
        if path == Path(failing_name):
            raise OSError("No space left on device")
        write_file(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(upgrade, "_write_file", write_or_fail)
        with pytest.raises(OSError, match="No space"):
            upgrade.upgrade_project(Path())
    assert read_params() == params
    assert is_current("pipelines/run") == (failing_name == "pipelines/checksums.json")

    assert "edited" not in upgrade_files()
    assert upgrade.Checksums.read_json(paths.CHECKSUMS) == upgrade.compute_shipped_checksums()
    assert all(map(is_current, upgrade.compute_shipped_checksums().files))
    assert read_params() == params
    assert not read_yaml(paths.PARAMS).keys() & STUDY_SECTIONS


def test_upgrade_rejects_invalid_project_before_writing(project):
    with pytest.raises(LangCBMError, match="is not a LangCBM project"):
        upgrade.upgrade_project(project.parent)
    append_text(paths.PARAMS, "gate: [")
    original = hash_project_files()
    with pytest.raises(LangCBMError, match="Cannot read"):
        upgrade.upgrade_project(project)
    assert hash_project_files() == original
