import json
import runpy
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from langcbm.cli import app
from langcbm.data.examples import read_examples
from langcbm.errors import LangCBMError
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.hashing import hash_files
from langcbm.pipeline import paths
from langcbm.pipeline.init import init_project
from langcbm.pipeline.upgrade import upgrade_project
from langcbm.runtime import apply_data_umask
from langcbm.serialization import STUDY_PARAMS_PATH, STUDY_SECTIONS, read_yaml


def write_study(directory, cell="scans\\{}.png"):
    (directory / "scans").mkdir(parents=True)
    rows = ["Image;Diagnosis;Patient ID;Border;Sex"]
    for n in range(24):
        Image.new("L", (4, 4), n).save(directory / "scans" / f"{n}.png")
        (directory / "scans" / f"{n}.png").chmod(0o444)
        rows.append(f"{cell.format(n)};{'AB'[n // 12]};{n // 2:03};{['even', 'ragged'][n % 2]};f")
    Image.new("L", (4, 4), 99).save(directory / "scans" / "unlisted.png")
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory / "labels.csv"


def run_prepare(project):
    with chdir(project):
        shutil.rmtree(paths.OUTPUTS, ignore_errors=True)  # as DVC does
        runpy.run_path("pipelines/prepare.py", run_name="__main__")
        return read_examples(paths.EXAMPLES)


def get_mode(path):
    return path.stat().st_mode & 0o777


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_init_from_table_creates_a_self_contained_private_project(tmp_path):
    source, project = tmp_path / "source", tmp_path / "Skin study #2"
    project.mkdir()
    project.chmod(0o755)
    with apply_data_umask():  # as the command does
        report = init_project(project, table=write_study(source, f"{source}/scans/{{}}.png"))
    assert {get_mode(path) for path in [project, *(project / "data").rglob("*")]} == {0o700, 0o600}
    shutil.rmtree(source)
    assert {"  Patient ID: the patient", "  Border: one-of concept (even, ragged)"} <= set(report)
    assert read_yaml(project / "params.yaml")["name"] == "Skin-study-2"
    assert str(tmp_path) not in (project / "params.yaml").read_text()
    assert read_yaml(project / "data.dvc")["outs"][0]["nfiles"] == 24 + 2
    assert (project / "data/scans/0.png").stat().st_mode & 0o200
    staged = subprocess.check_output(["git", "show", ":.dvc/config"], cwd=project, text=True)
    assert "analytics = false" in staged
    assert "check_update = false" in staged

    examples = run_prepare(project)
    assert all(example.pixel_hash for example in examples)
    assert len({(example.label, example.split) for example in examples}) == 6
    assert len({(example.patient, example.split) for example in examples}) == 12
    assert (examples[0].id, examples[0].patient) == ("labels.csv row 2", "000")
    assert len(list((project / paths.SAMPLE).iterdir())) == 4
    notes = json.loads((project / paths.PREPARED / "notes.json").read_text())
    assert notes[-1] == "Examples: 16 train, 4 validation, 4 test."

    header, *rows = (project / "data/labels.csv").read_text().splitlines()
    Image.new("L", (4, 4), 200).save(project / "data/scans/new.png")
    rows = [header, "new;A;000;even;f", *reversed(rows)]
    (project / "data/labels.csv").write_text("\n".join(rows))
    later_splits = {example.image: example.split for example in run_prepare(project)}
    assert later_splits.pop("data/scans/new.png") == examples[0].split
    assert later_splits == {example.image: example.split for example in examples}


def test_init_with_umask_007_creates_a_group_writable_project(tmp_path, monkeypatch):
    monkeypatch.setenv("LANGCBM_UMASK", "007")
    project, table = tmp_path / "project", write_study(tmp_path / "source")
    assert CliRunner().invoke(app, ["init", str(project), "--table", str(table)]).exit_code == 0
    assert {get_mode(path) for path in [project, *(project / "data").rglob("*")]} == {0o770, 0o660}
    for path in project.rglob("*"):
        assert get_mode(path) & 0o070 == get_mode(path) >> 3 & 0o070, path
    assert "shared = group" in (project / ".dvc/config.local").read_text()
    assert "sharedrepository = 1" in (project / ".git/config").read_text()


def test_init_inside_a_work_tree_creates_a_reproducible_lines_project(tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    project = tmp_path / "demo"
    project.mkdir()
    (project / ".gitignore").write_text("mine")
    init_project(project, preset="lines")
    assert not any((project / name).exists() for name in (".git", "data.dvc", "pipelines/presets"))
    assert (project / ".gitignore").read_text().startswith("mine\n/outputs/\n")
    assert read_yaml(project / "params.yaml")["name"] == "lines"
    assert read_yaml(project / "pipelines/studies/dvc.yaml") == read_yaml(
        PACKAGE_DATA_DIRECTORY / "pipelines/studies/dvc.yaml"
    )

    assert tuple(read_yaml(project / STUDY_PARAMS_PATH)) == STUDY_SECTIONS
    assert not read_yaml(project / paths.PARAMS).keys() & STUDY_SECTIONS
    assert upgrade_project(project)[0] == "The project is up to date."

    (project / "params.yaml").write_text("data: {source: lines, train: 4, validation: 4, test: 30}")
    run_prepare(project)
    first_hashes = hash_files(project / "outputs")
    run_prepare(project)
    assert hash_files(project / "outputs") == first_hashes
    assert sum(name.startswith("sample/") for name in first_hashes) == 24


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("params.yaml", "mine: 1", "params.yaml exists, and init never overwrites"),
        ("labels.csv", "image,label,border\n0,A,even\n1,,ragged\n2,B,even", "row 3.*is blank"),
        ("labels.csv", "image,label,border\nx,A,even\ny,B,ragged", "--data"),
        ("data.dvc", "mine", "data.dvc exists"),
    ],
)
def test_failed_init_leaves_the_directory_unchanged(tmp_path, name, text, message):
    table = write_study(tmp_path)
    (tmp_path / ".gitignore").write_text("mine")
    (tmp_path / name).write_text(text)
    tmp_path.chmod(0o755)
    before = read_tree(tmp_path)
    with pytest.raises(LangCBMError, match=message):
        init_project(tmp_path, table=table)
    assert read_tree(tmp_path) == before
    assert get_mode(tmp_path) == 0o755


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either --table FILE or --preset"),
        ({"preset": "table"}, "no preset 'table'. Presets: .*lines, wbcatt"),
        ({"preset": "wbcatt"}, "needs --data"),
        ({"preset": "lines", "recipe": "gpu"}, "no recipe 'gpu'. Recipes: cpu, paper"),
        ({"preset": "cub", "concepts": Path("list.txt")}, "--concepts goes with"),
        ({"preset": "lines", "name": "a/b"}, "--name a-b"),
    ],
)
def test_init_with_invalid_option_creates_no_directory(tmp_path, options, message):
    with pytest.raises(LangCBMError, match=message):
        init_project(tmp_path / "new" / "project", **options)
    assert not read_tree(tmp_path)
