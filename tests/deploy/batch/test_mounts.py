"""An unmounted network share stops the job, and a missing file does not."""

import pytest

from langcbm.deploy.batch import run
from langcbm.deploy.batch.listing import MountMonitor
from langcbm.errors import UnavailableError
from langcbm.images.source import UnreadableImageError
from langcbm.prediction import Prediction
from langcbm.vlm import batching

READABLE, UNREADABLE = Prediction("scored", sha256="0"), Prediction("failed")


def write_manifest(job, *options):
    table = job.image_directory.with_name("manifest.csv")
    table.write_text(
        "\n".join(map(str, ["image", *sorted(job.image_directory.iterdir()), *options]))
    )
    return table


@pytest.mark.parametrize("layout", ["manifest", "directory", "subdirectory", "links"])
def test_resume_keeps_finished_rows_while_share_is_unmounted(job, tmp_path, capsys, layout):
    source = tmp_path / "inputs"
    source.mkdir()
    if layout == "subdirectory":
        job.image_directory = source / "share"
    job.add_images(10)
    (source / "local.png").write_bytes((job.image_directory / "0000.png").read_bytes())
    if layout == "links":
        for image in job.image_directory.iterdir():
            (source / image.name).symlink_to(image)
    source = {"directory": job.image_directory}.get(layout, source)
    source = write_manifest(job) if layout == "manifest" else source
    job.interrupt(source=source, image_count=8)

    moved_path = job.image_directory.rename(tmp_path / "away")
    assert job.score(source=source) == 3
    job.image_directory.mkdir()  # a mount point
    assert job.score(source=source) == 3
    assert capsys.readouterr().err.count(f"{job.image_directory} has gone") == 2

    moved_path.replace(job.image_directory)
    assert job.score(source=source) == 0
    record = job.read_record()
    assert (record.counts.failed, record.counts.rescored, record.attempts[0].rows) == (0, 0, 8)


def test_missing_file_fails_and_removed_marker_accepts_empty_directory(job, tmp_path):
    job.add_images(10)
    table = write_manifest(job, job.image_directory / "absent.png", tmp_path / "never/absent.png")
    assert job.score("--max-failures", 1, source=table) == 0
    assert job.read_record().counts.failed == 2

    job.output_path = job.output_path.with_name("second.csv")
    job.interrupt(source=table, image_count=8)
    job.image_directory.rename(tmp_path / "away")
    job.image_directory.mkdir()
    (job.image_directory / ".removed").touch()
    assert job.score(source=table) == 1


def test_unmount_before_fhir_export_stops_job(job, tmp_path):
    job.add_images(1)
    write = run.write_temporary_outputs

    def unmount_and_write(*arguments):
        job.image_directory.rename(tmp_path / "away")
        return write(*arguments)

    job.monkeypatch.setattr(run, "write_temporary_outputs", unmount_and_write)
    assert job.score("--fhir", tmp_path / "fhir.ndjson") == 3


def test_mount_monitor_detects_outage_in_unopened_directory(tmp_path):
    (tmp_path / "local.png").touch()

    def monitor_predictions(*named_predictions):
        return list(MountMonitor(tmp_path, []).monitor_predictions(named_predictions))

    with pytest.raises(UnavailableError, match="share/ann has gone"):
        monitor_predictions(("share/ann/1.png", READABLE), ("share/bob/1.png", UNREADABLE))


def test_briefly_unreadable_file_is_scored_in_same_run(job, monkeypatch):
    job.add_images(3)
    open_source, outages = batching.open_source, [job.image_directory / "0001.png"]

    def fail_once(source):
        if source in outages:
            outages.remove(source)
            raise UnreadableImageError("Stale file handle")
        return open_source(source)

    monkeypatch.setattr(batching, "open_source", fail_once)
    assert job.score() == 0
    assert (outages, job.read_record().counts.failed) == ([], 0)


@pytest.mark.parametrize(
    ("source", "expected_code"),
    [
        ("days/2020-01-01", 0),  # empty
        ("days/2020-01-02", 0),  # only ignored files
        ("days/2020-01-03", 0),  # absent
        ("days/2020-01-3l", 2),
        ("days/2920-01-03", 2),
        ("dasy/2020-01-03", 2),
        ("unmounted/2020-01-03", 3),
    ],
)
def test_allow_empty_accepts_only_dated_directory_without_images(
    job, tmp_path, source, expected_code
):
    for directory in ("days/2020-01-01", "days/2020-01-02", "unmounted"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "days/2020-01-02/notes.txt").write_text("closed")

    assert job.score("--allow-empty", source=tmp_path / source) == expected_code
    assert job.score("--allow-empty", "--model", "mistyped", source=tmp_path / source) == 2
    assert job.score(source=tmp_path / source) == 2
    assert job.list_files() == []
