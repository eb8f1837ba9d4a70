import shutil
import sqlite3
from contextlib import closing, suppress

import pytest

from langcbm.deploy.batch import run
from langcbm.deploy.batch.workspace import JobWorkspace
from langcbm.errors import UnavailableError
from langcbm.hashing import hash_file
from langcbm.scoring.bundle import MANIFEST_FILENAME, Release, read_manifest


@pytest.fixture
def job(job):
    job.add_images(30)
    return job


def test_job_stops_on_vlm_outage_and_same_command_resumes(job, capsys):
    expected = job.score_uninterrupted()
    job.interrupt()
    assert "The same command resumes" in capsys.readouterr().err
    initial_count = job.server.described_count

    assert job.score() == 0

    assert job.output_path.read_bytes() == expected
    first, second = job.read_record().attempts
    assert (first.rows + second.rows, job.server.described_count - initial_count) == (
        30,
        second.rows,
    )
    assert job.list_files() == ["results.csv", "results.csv.run.json"]


def test_run_record_lists_inference_config_of_each_attempt_once(job):
    job.interrupt()
    job.monkeypatch.setenv("LANGCBM_VLM_CONCURRENCY", "3")
    assert job.score() == 0
    first, second = job.read_record().inference
    assert (first.backend, first.readout) == ("remote", "generate")
    assert first.batch_size < second.batch_size

    job.add_images(1)
    assert job.score() == 0
    assert job.read_record().inference == (first, second)


def test_resume_accepts_journal_without_inference_table(job):
    job.interrupt()
    with closing(sqlite3.connect(JobWorkspace(job.output_path).journal_path)) as database:
        database.execute("DROP TABLE inference")

    assert job.score() == 0
    assert (len(job.read_record().attempts), len(job.read_record().inference)) == (2, 1)


def test_resume_rescores_inputs_changed_during_interruption(job, capsys):
    job.interrupt()
    job.add_images(1)
    shutil.copy(job.image_directory / "0025.png", job.image_directory / "0000.png")
    (job.image_directory / "0001.png").unlink()

    assert job.score() == 0

    assert "2 more have changed or gone" in capsys.readouterr().err
    assert job.read_record().counts.rescored == 1
    assert job.read_rows()[0]["sha256"] == hash_file(job.image_directory / "0025.png")
    assert job.output_path.read_bytes() == job.score_uninterrupted()


def test_resume_rejects_different_model_or_source(job, other_model, capsys):
    job.interrupt()
    copy = shutil.copytree(job.image_directory, job.image_directory.with_name("copy"))
    capsys.readouterr()

    assert job.score("--model", other_model) == job.score(source=copy) == 2

    model_error, input_error = capsys.readouterr().err.splitlines()
    assert "unfinished job with model" in model_error
    assert f"unfinished job on {job.image_directory}" in input_error
    assert job.score() == 0
    assert len(job.read_record().attempts) == 2


def test_resume_rejects_different_model_with_same_name(job, other_model, capsys):
    directory = job.image_directory.with_name("model")

    def install_as_version_1(source):
        shutil.rmtree(directory, ignore_errors=True)
        manifest = read_manifest(shutil.copytree(source, directory))
        release = Release(name="shapes", version=1, content_hash=manifest.content_hash)
        manifest.model_copy(update={"release": release}).write_json(directory / MANIFEST_FILENAME)
        return manifest.content_hash

    original, job.model = job.model, directory
    first_hash = install_as_version_1(original)
    job.interrupt()
    second_hash = install_as_version_1(other_model)
    assert job.score() == 2
    assert f"({first_hash[:12]}, generate), not model shapes/1 ({second_hash[:12]}" in (
        capsys.readouterr().err
    )

    install_as_version_1(original)
    assert job.score() == 0
    job.add_images(1)
    install_as_version_1(other_model)
    assert job.score() == 2
    assert [row["model_hash"] for row in job.read_rows()] == [first_hash] * 30


def test_job_without_rows_leaves_no_files(job):
    job.server.fail_after = 0
    assert job.score() == 3
    assert job.list_files() == []


def test_finished_results_are_not_rescored_or_replaced(job, other_model, capsys):
    assert job.score() == 0
    results, requests = job.output_path.read_bytes(), job.server.request_count

    def get_error_output(*options, source=None):
        capsys.readouterr()
        assert job.score(*options, source=source) == 2
        return capsys.readouterr().err

    assert job.score() == 0
    assert "Nothing to do" in capsys.readouterr().out
    assert "results of model" in get_error_output("--model", other_model)
    assert "no such DICOM or FHIR output" in get_error_output(
        "--fhir", job.output_path.with_name("fhir")
    )
    other_images = shutil.copytree(job.image_directory, job.image_directory.with_name("other"))
    assert job.score(source=other_images) == 0
    (other_images / "0000.png").unlink()
    assert "other inputs" in get_error_output(source=other_images)
    assert job.output_path.read_bytes() == results
    job.output_path.write_text("corrected by hand")
    job.add_images(1)
    assert "has changed since" in get_error_output()
    assert (job.output_path.read_text(), job.server.request_count) == (
        "corrected by hand",
        requests,
    )


def test_run_record_of_moved_results_is_kept(job):
    assert job.score() == 0
    record = JobWorkspace(job.output_path).run_record_path.read_bytes()
    job.output_path.unlink()

    job.interrupt()

    (kept,) = job.output_path.parent.glob("*.run.json")
    assert kept != JobWorkspace(job.output_path).run_record_path
    assert kept.read_bytes() == record


def test_job_stops_when_input_directory_disappears(job, capsys):
    moved_path, completion = job.image_directory.with_name("away"), job.server.build_completion

    def remove_directory_at_fifth_image(*request):
        if job.server.described_count >= 5:
            with suppress(FileNotFoundError):
                job.image_directory.rename(moved_path)
        return completion(*request)

    job.server.build_completion = remove_directory_at_fifth_image
    assert job.score() == 3
    assert "has gone" in capsys.readouterr().err

    job.server.build_completion = completion
    moved_path.rename(job.image_directory)
    assert job.score() == 0
    assert job.read_record().counts.failed == 0


def test_resume_with_unreachable_registry_exits_as_unavailable(job, capsys):
    def raise_unavailable(*_):
        raise UnavailableError("Cannot use the MLflow store.")

    job.interrupt()
    job.monkeypatch.setattr(run, "load_model", raise_unavailable)
    assert job.score() == 3
    assert "delete" not in capsys.readouterr().err


def test_damaged_journal_is_named_in_error(job, capsys):
    job.interrupt()
    JobWorkspace(job.output_path).journal_path.write_bytes(b"damaged" * 1000)
    assert job.score() == 2
    assert "journal.sqlite is damaged" in capsys.readouterr().err


def test_resume_uses_pinned_version_after_alias_moves(job, other_model, tmp_path, capsys):
    from langcbm.scoring.registry.store import open_store

    job.monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    with open_store(create=True) as store:
        registry = store.client
    registry.create_registered_model("shapes")
    for directory in (job.model, other_model):
        copy = shutil.copytree(directory, tmp_path / directory.name / "artifacts/model")
        manifest = read_manifest(copy)
        release = Release(name="shapes", content_hash=manifest.content_hash)
        manifest.model_copy(update={"release": release}).write_json(copy / MANIFEST_FILENAME)
        registry.create_model_version("shapes", str(tmp_path / directory.name))
    job.model = "models:/shapes@champion"

    registry.set_registered_model_alias("shapes", "champion", "1")
    job.interrupt()
    registry.set_registered_model_alias("shapes", "champion", "2")
    assert job.score() == 0

    assert {row["model_version"] for row in job.read_rows()} == {"shapes/1"}
    assert job.read_record().model.pinned == "models:/shapes/1"
    assert job.score() == 2
    assert "not model shapes/2" in capsys.readouterr().err
