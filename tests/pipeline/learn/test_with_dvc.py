import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from typer.testing import CliRunner

from langcbm.cli import app
from langcbm.data.confirmed import StoredCases
from langcbm.data.examples import read_examples
from langcbm.data.targets import read_targets
from langcbm.errors import LangCBMError
from langcbm.hashing import hash_files
from langcbm.pipeline import case_store, paths
from langcbm.pipeline.init import init_project
from langcbm.training.descriptions import describe_examples
from langcbm.training.sft.train import train_sft
from tests import training_runs
from tests.pipeline.learn.reviewed_project import ReviewFixture, make_image, run_prepare
from tests.tiny import SCHEMA


def run_dvc_command(project, *arguments, exit_code=0):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command, environment = [sys.executable, "-m", "dvc", *arguments], os.environ | {"PATH": path}
    process = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert process.returncode == exit_code, process.stderr
    return process.stderr if exit_code else process.stdout


def set_params(project, **values):
    text = (project / paths.PARAMS).read_text()
    for key, value in values.items():
        text = re.sub(rf"(?m)^(  {key}): \d+", rf"\1: {value}", text, count=1)
    (project / paths.PARAMS).write_text(text)


def test_model_learns_value_that_occurs_only_in_confirmed_cases(
    review, project, tiny_bases, tmp_path
):
    for seed in range(100, 104):
        review.add(f"{seed}.png", make_image(seed, "light green"))
        review.correct(f"{seed}.png", colour="light green", patient=str(seed))
    options = ["--project", str(project), "--images", str(review.directory)]
    assert "Added: 4" in CliRunner().invoke(app, ["learn", str(review.results), *options]).output
    assert json.loads(run_dvc_command(project, "status", "--json", "data.dvc")) == {}

    set_params(project, max_images=320)
    assert "add 4 training images" in run_dvc_command(project, "repro", "verbalize")
    examples = read_examples(project / paths.EXAMPLES, include_unlabelled=True)
    config = training_runs.make_sft_config(
        tiny_bases["smolvlm"], evaluations=1, description_share=0
    )
    targets, output_directory = read_targets(project / paths.TARGETS), tmp_path / "sft"
    with chdir(project):
        train_sft(
            config,
            SCHEMA,
            examples,
            targets,
            checkpoint_directory=output_directory,
            output_directory=output_directory,
            log=lambda *_: None,
        )
        readout = training_runs.make_trained_vlm(
            config.vlm.resolve_directory(), output_directory / "adapter"
        ).load_readout("one-pass")
        vlm_outputs = describe_examples(
            readout, examples[-8:], config.image, "test rows, then the cases"
        )
    green = SCHEMA.format_description({"colour": "light green"})
    assert [green in r.description for r in vlm_outputs.values()] == [False] * 4 + [True] * 4


def confirm_and_learn(review, seed):
    review.add(f"{seed}.png", make_image(seed))
    review.correct(f"{seed}.png", bar="no", patient=str(seed))
    return review.learn()


def test_learn_does_not_overwrite_unpulled_cases(review, project, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    def copy_dvc_file(other):
        shutil.copyfile(other / "data.dvc", project / "data.dvc")  # as `git pull` does

    def assert_learn_rejected():
        before = hash_files(project / "data"), (project / "data.dvc").read_text()
        with pytest.raises(LangCBMError, match="could drop another user's cases"):
            confirm_and_learn(review, 100)
        assert (hash_files(project / "data"), (project / "data.dvc").read_text()) == before

    other_review = ReviewFixture(
        tmp_path / "their review", shutil.copytree(project, tmp_path / "theirs")
    )
    confirm_and_learn(other_review, 200)
    copy_dvc_file(other_review.project)
    assert_learn_rejected()  # nothing of their version is here, not even its listing

    cache_config = f"[cache]\ndir = {other_review.project / '.dvc/cache'}\n"
    (project / ".dvc/config.local").write_text(cache_config)
    run_dvc_command(project, "checkout", "data.dvc")
    with monkeypatch.context() as patch:
        patch.setattr(case_store, "track_with_dvc", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            review.learn()
    review.learn()  # the untracked changes of the killed run do not block it
    stored_cases = StoredCases.from_directory(project / case_store.CASES_DIRECTORY).cases
    assert {case.path for case in stored_cases} == {"100.png", "200.png"}

    confirm_and_learn(other_review, 201)
    copy_dvc_file(other_review.project)
    assert_learn_rejected()  # fetched, and not checked out


def test_learn_tracks_cases_in_project_with_generated_data(tmp_path):
    project = tmp_path / "lines"
    init_project(project, preset="lines")
    set_params(project, train=4, validation=2, test=2)
    review = ReviewFixture(tmp_path / "review", project)
    review.add("new.png", make_image(100))
    review.add("drawn.png", project / run_prepare(project)[-1].image)
    for name in review.rows:
        review.correct(name, diagnosis="triangle", **{"concept.intersections": "3"})
    summary = review.learn()
    assert (summary.get_paths("Added"), summary.get_paths("Skipped")) == (
        ["new.png"],
        ["drawn.png"],
    )

    shutil.rmtree(project / "data/confirmed")
    run_dvc_command(project, "checkout", "data/confirmed.dvc")
    added = run_prepare(project)[-1]
    assert (added.split, added.label) == ("train", "triangle")
    assert added.annotation == {"intersections": "3"}
