import random
import shutil
import signal
import time
from contextlib import closing
from hashlib import sha256
from itertools import count
from threading import Event

import pytest

from langcbm.deploy.batch.journal import Journal
from langcbm.deploy.batch.workspace import JobWorkspace
from langcbm.hashing import hash_file
from langcbm.images.decode import decode_image
from langcbm.images.preprocessing import preprocess_image
from langcbm.scoring.bundle import read_manifest
from langcbm.vlm.backends.remote import to_data_url
from tests.deploy.batch.forks import mark_as_crashing

KILLED = -signal.SIGKILL


def read_journaled_names(job):
    """Return the journal's names, read from a copy so that the original stays unchanged."""
    workspace, copy = JobWorkspace(job.output_path), job.image_directory.with_name("copy")
    if not workspace.journal_path.exists():
        return set()
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(workspace.directory, copy)
    with closing(Journal(copy / workspace.journal_path.name)) as journal:
        files = job.image_directory.iterdir()
        return {file.name for file in files if journal.is_current(file.name, job.image_directory)}


def test_repeated_kills_lose_no_row_and_rescore_no_journaled_image(job, forks):
    job.add_images(300)
    expected, settings = job.score_uninterrupted(), read_manifest(job.model).image
    hashes = {
        file.name: sha256(
            to_data_url(preprocess_image(decode_image(file), settings)).encode()
        ).hexdigest()
        for file in job.image_directory.iterdir()
    }
    rng, done, request_counts = random.Random(0), set(), {}

    for kill in range(20):
        initial_count = job.server.described_count
        forks.start(job.build_arguments())
        if kill % 4 and len(done) < 240:  # the other kills come while it is starting
            job.wait_for_images(initial_count + rng.randrange(1, 30))
            time.sleep(rng.uniform(0, 0.005))
        else:
            time.sleep(rng.uniform(0, 0.05))
        forks.kill()
        assert forks.wait() == KILLED
        assert not any(job.output_path.parent.glob("[!.]*"))
        journaled_names = read_journaled_names(job)
        assert journaled_names >= done
        request_counts |= {name: job.server.images[hashes[name]] for name in journaled_names - done}
        done = journaled_names
    assert job.score() == 0

    assert job.output_path.read_bytes() == expected
    assert len(job.read_record().attempts) > 3
    assert min(request_counts.values()) >= 1
    assert {name: job.server.images[hashes[name]] for name in request_counts} == request_counts
    assert job.list_files() == ["results.csv", "results.csv.run.json"]


def test_kill_at_each_file_change_leaves_no_partial_output(job, forks):
    job.add_images(3)
    expected = job.score_uninterrupted("--fhir", job.image_directory.with_name("fhir"))
    resources = job.image_directory.with_name("fhir").read_text().count("\n")
    fhir, states = job.output_path.with_name("fhir.ndjson"), set()

    for change in count(1):
        job.server.images.clear()
        forks.start(job.build_arguments("--fhir", fhir), die_at=change)
        if (code := forks.wait()) == 0:
            break
        assert code == KILLED
        states.add(tuple(sorted(path.name for path in job.output_path.parent.glob("[!.]*"))))
        assert not job.output_path.exists() or job.output_path.read_bytes() == expected
        assert not fhir.exists() or fhir.read_text().count("\n") == resources > 0

        assert job.score("--fhir", fhir) == 0
        assert (
            job.read_record().results_sha256
            == hash_file(job.output_path)
            == sha256(expected).hexdigest()
        )
        assert list(job.server.images.values()) == [1, 1, 1]
        assert job.list_files() == ["fhir.ndjson", "results.csv", "results.csv.run.json"]
        shutil.rmtree(job.output_path.parent)

    order = ("fhir.ndjson", "results.csv", "results.csv.run.json")
    assert states == {order[:length] for length in range(4)}


def test_kill_at_each_step_of_update_leaves_old_or_new_outputs(job, forks):
    job.add_images(2)
    fhir = job.output_path.with_name("fhir.ndjson")
    assert job.score("--fhir", fhir) == 0
    snapshot = shutil.copytree(job.output_path.parent, job.image_directory.with_name("snapshot"))
    job.add_images(2)
    (job.image_directory / "0003.png").replace(job.image_directory / "0000.png")
    versions = {path: [path.read_bytes()] for path in (job.output_path, fhir)}
    assert job.score() == 0
    for path, contents in versions.items():
        contents.append(path.read_bytes())
    expected_files, states = job.list_files(), set()

    for change in count(1):
        shutil.rmtree(job.output_path.parent)
        shutil.copytree(snapshot, job.output_path.parent)
        forks.start(job.build_arguments(), die_at=change)
        if forks.wait() == 0:
            break
        states.add(tuple(contents.index(path.read_bytes()) for path, contents in versions.items()))

        assert job.score() == 0
        assert all(path.read_bytes() == contents[1] for path, contents in versions.items())
        assert job.read_record().results_sha256 == hash_file(job.output_path)
        assert job.list_files() == expected_files
        (archived,) = job.output_path.parent.glob("*.superseded/*/results.csv")
        assert archived.read_bytes() == versions[job.output_path][0]

    assert states == {(0, 0), (0, 1), (1, 1)}


@pytest.mark.usefixtures("crashing_decoder")
def test_fatal_images_get_failed_rows_and_others_are_scored(job, forks, capsys):
    job.add_images(40)
    mark_as_crashing(job.image_directory / "0025.png", signal.SIGKILL)
    mark_as_crashing(job.image_directory / "0026.png", signal.SIGSEGV)
    forks.start(job.build_arguments())
    assert forks.wait() in (KILLED, -signal.SIGSEGV)

    assert job.score() == 7

    failed = {row["path"]: row for row in job.read_rows() if row["status"] == "failed"}
    assert {path: row["reason_code"] for path, row in failed.items()} == {
        "0025.png": "out_of_memory",
        "0026.png": "unreadable",
    }
    stderr = capsys.readouterr().err
    for path, row in failed.items():
        assert path in stderr
        assert row["sha256"] == hash_file(job.image_directory / path)
    assert len(job.read_rows()) == 40

    job.monkeypatch.setenv(
        "REMAINING_CRASHES_FILE", str(counter := job.image_directory.with_name("n"))
    )
    counter.write_text("2")  # two unrelated kills in a row
    described = job.server.described_count
    assert job.score() == 0
    assert counter.read_text() == "-1"  # the retry ran in child processes
    assert (job.read_record().counts.failed, job.server.described_count) == (1, described + 1)


def test_concurrent_job_on_same_output_is_rejected(job, forks, capsys):
    job.add_images(40)
    build_completion, release = job.server.build_completion, Event()

    def block_after_first(*request):
        assert not job.server.described_count or release.wait(120)
        return build_completion(*request)

    job.server.build_completion = block_after_first
    forks.start(job.build_arguments())
    job.wait_for_images(1)
    code = job.score()
    release.set()

    assert (code, forks.wait()) == (2, 0)
    assert "Another job is writing" in capsys.readouterr().err
    assert len(job.read_rows()) == job.server.described_count == 40


def test_full_disk_during_scoring_loses_no_row(job, forks):
    job.add_images(60)
    expected, done = job.score_uninterrupted(), []
    for limit in (100, 100_000, 200_000):
        forks.start(job.build_arguments(), file_limit=limit)
        assert forks.wait() == 4
        done.append(len(read_journaled_names(job)))

    assert done[0] < done[1] < done[2]
    assert job.score() == 0
    assert job.output_path.read_bytes() == expected


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_full_disk_during_writing_causes_no_rescoring(suffix, job, capsys):
    job.add_images(5)
    job.output_path = job.output_path.with_suffix(suffix)
    workspace = JobWorkspace(job.output_path)
    workspace.directory.mkdir(parents=True)
    workspace.temporary_results_path.symlink_to("/dev/full")

    assert job.score() == 4
    assert "No space left" in capsys.readouterr().err
    assert job.list_files() == [workspace.directory.name]

    workspace.temporary_results_path.unlink()
    assert job.score() == 0
    assert job.server.described_count == 5
    assert job.output_path.read_bytes() == job.score_uninterrupted()
