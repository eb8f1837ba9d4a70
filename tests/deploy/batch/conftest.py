"""Fixtures for jobs that score against a fake VLM server, which counts requests for each image."""

import csv
import json
import random
import shutil
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest

from langcbm import cli
from langcbm.deploy.batch import passes
from langcbm.deploy.batch.job import RunRecord, get_run_record_path
from tests import tiny
from tests.deploy.batch.forks import Forks, install_crashing_decoder
from tests.fake_vlm_server import FakeVlmServer, copy_model_with_canaries


@pytest.fixture(scope="session")
def model(tiny_bundle, tmp_path_factory):
    return copy_model_with_canaries(tiny_bundle, tmp_path_factory.mktemp("adopted") / "model")


@pytest.fixture(scope="session")
def other_model(model):
    directory = shutil.copytree(model, model.with_name("other"))
    manifest = json.loads((directory / "model.json").read_bytes())
    (directory / "model.json").write_text(json.dumps(manifest | {"data_hash": "other"}))
    return directory


@pytest.fixture(scope="session")
def forks(tmp_path_factory):
    with closing(Forks(install_crashing_decoder(tmp_path_factory.mktemp("hooks")))) as forks:
        yield forks


@pytest.fixture
def crashing_decoder(tmp_path, monkeypatch):
    """In the processes that a test starts, an image that `mark_as_crashing` changed is fatal."""
    monkeypatch.setenv("PYTHONPATH", install_crashing_decoder(tmp_path)["PYTHONPATH"])


@pytest.fixture
def server(model, monkeypatch):
    monkeypatch.setenv("LANGCBM_VLM_PATIENCE", "0")
    monkeypatch.setenv("LANGCBM_VLM_CONCURRENCY", "2")  # for small batches
    with FakeVlmServer.from_model_directory(model) as server:
        yield server


@dataclass
class BatchJobFixture:
    """An image directory, a model, and an empty output directory."""

    image_directory: Path
    output_path: Path
    model: Path
    server: FakeVlmServer
    monkeypatch: pytest.MonkeyPatch

    def add_images(self, image_count):
        """Add `image_count` images, all distinct."""
        self.image_directory.mkdir(exist_ok=True)
        first = len(list(self.image_directory.iterdir()))
        for number in range(first, first + image_count):
            rng = random.Random(number)
            annotation = {"colour": rng.choice(list(tiny.COLOURS)), "bar": "no", "spots": ()}
            tiny.draw_image(annotation, rng).save(self.image_directory / f"{number:04}.png")

    def build_arguments(self, *options, source=None):
        """A later option replaces an earlier one."""
        default_options = [
            "--model",
            self.model,
            "--vlm-url",
            self.server.url,
            "--out",
            self.output_path,
            *options,
        ]
        return ["score", *map(str, [source or self.image_directory, *default_options])]

    def score(self, *options, source=None):
        """Run `langcbm score` and return its exit code."""
        self.monkeypatch.setattr(
            sys, "argv", ["langcbm", *self.build_arguments(*options, source=source)]
        )
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code

    def interrupt(self, *, source=None, image_count=20):
        """Leave an unfinished job, whose VLM server failed after `image_count` images.

        That server is a separate one: a request that the job abandoned may still arrive later,
        and must not be counted for the next run.
        """
        with FakeVlmServer(self.server.schema) as failing_server:
            failing_server.fail_after = image_count
            assert self.score("--vlm-url", failing_server.url, source=source) == 3
        assert not self.output_path.exists()

    def score_uninterrupted(self, *options):
        """Return the results of the same job, run without interruption to another output path."""
        output_path = self.image_directory.with_name(f"uninterrupted{self.output_path.suffix}")
        assert self.score(*options, "--out", output_path) == 0
        self.server.images.clear()
        return output_path.read_bytes()

    def wait_for_images(self, image_count):
        deadline = time.monotonic() + 120
        while self.server.described_count < image_count:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def after_each_pass(self, callback):
        """Call `callback` with the pass number, from 1, just before the inputs are listed again."""
        refresh, pass_numbers = passes.InputMonitor.refresh, count(1)

        def call_and_refresh(monitor):
            callback(next(pass_numbers))
            refresh(monitor)

        self.monkeypatch.setattr(passes.InputMonitor, "refresh", call_and_refresh)

    def read_rows(self):
        with self.output_path.open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def read_record(self):
        return RunRecord.read_json(get_run_record_path(self.output_path))

    def list_files(self):
        return sorted(path.name for path in self.output_path.parent.iterdir())


@pytest.fixture
def job(model, server, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "WRITE_DEBOUNCE_SECONDS", 0)
    return BatchJobFixture(
        tmp_path / "images", tmp_path / "out/results.csv", model, server, monkeypatch
    )
