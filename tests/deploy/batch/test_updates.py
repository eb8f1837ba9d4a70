"""Inputs that arrive, change or vanish, during a run and after it."""

import json
import shutil
from collections import Counter

import pydicom
import pytest

from langcbm.deploy.batch import passes
from langcbm.deploy.batch.job import get_run_record_path
from langcbm.hashing import hash_file
from langcbm.review.cases import ReviewSession
from langcbm.review.corrections import (
    CorrectionEntry,
    CorrectionLog,
    FieldChange,
    get_corrections_path,
)
from langcbm.scoring.bundle import read_manifest
from langcbm.scoring.results import get_table_writer
from langcbm.vlm import batching
from langcbm.vlm.backends.remote import to_data_url
from langcbm.vlm.batching import PreprocessedImage
from tests.dicom_files import GRAYSCALE_PIXELS, make_dicom
from tests.fake_vlm_server import FakeResponse


@pytest.fixture
def job(job):
    job.add_images(12)
    return job


def get_reason_codes(job):
    return {row["path"]: row["reason_code"] for row in job.read_rows() if row["status"] == "failed"}


def test_inputs_changed_during_run_are_in_results(job, capsys):
    def change_inputs(pass_number):
        if pass_number == 1:
            job.add_images(2)
            (job.image_directory / "0013.png").replace(job.image_directory / "0000.png")
            (job.image_directory / "0001.png").unlink()
            (job.image_directory / "0002.png").touch()

    job.after_each_pass(change_inputs)
    assert job.score() == 0

    assert "removed during the run: 0001.png" in capsys.readouterr().err
    assert (job.server.described_count, job.read_record().counts.rescored) == (14, 1)
    assert job.output_path.read_bytes() == job.score_uninterrupted()


def test_continuously_changing_inputs_end_run_without_stale_row(job, capsys):
    def change_inputs(pass_number):
        if pass_number <= passes.MAX_PASSES:
            job.add_images(1)
            with (job.image_directory / "0000.png").open("ab") as file:
                file.write(b"more")

    job.after_each_pass(change_inputs)
    assert job.score() == 8
    assert "still being written when the job ended: 0000.png, 0015.png" in capsys.readouterr().err
    assert (list(get_reason_codes(job)), len(job.read_rows())) == (["0000.png", "0015.png"], 16)

    assert job.score() == 0
    assert job.output_path.read_bytes() == job.score_uninterrupted()


def test_job_waits_for_partially_written_file(job):
    image = job.image_directory / "0000.png"
    content = image.read_bytes()
    image.write_bytes(content[:60])
    job.monkeypatch.setattr(passes, "WRITE_DEBOUNCE_SECONDS", 1000)
    sleep = passes.time.sleep
    job.monkeypatch.setattr(
        passes.time, "sleep", lambda s: image.write_bytes(content) if s > 500 else sleep(s)
    )

    assert job.score() == 0
    assert get_reason_codes(job) == {}


@pytest.mark.parametrize(
    ("new_indexes", "expected_code", "expected_count"), [([0, 1, 2], 0, 3), ([0], 8, 2)]
)
def test_manifest_may_gain_but_not_lose_rows_during_run(
    job, new_indexes, expected_code, expected_count
):
    manifest = job.image_directory / "list.csv"

    def write_manifest(indexes):
        manifest.write_text("path\n" + "".join(f"{index:04}.png\n" for index in indexes))

    write_manifest([0, 1])
    job.after_each_pass(lambda _: write_manifest(new_indexes))
    assert job.score(source=manifest) == expected_code
    assert len(job.read_rows()) == expected_count


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_update_scores_only_new_and_changed_files(job, suffix):
    job.output_path = job.output_path.with_suffix(suffix)
    for name in ("=1+1.png", "caf\udce9.png"):
        shutil.copy(job.image_directory / "0005.png", job.image_directory / name)
    (job.image_directory / "upload.tmp").write_text("partial")
    assert job.score() == 0
    job.add_images(3)
    (job.image_directory / "0017.png").replace(job.image_directory / "0000.png")
    (job.image_directory / "upload.tmp").unlink()
    initial_count = job.server.described_count

    assert job.score() == 0

    record = job.read_record()
    assert (job.server.described_count - initial_count, record.counts.rescored) == (3, 1)
    assert [attempt.rows for attempt in record.attempts] == [13, 3]
    assert job.output_path.read_bytes() == job.score_uninterrupted()
    expected = json.loads(
        get_run_record_path(job.image_directory.with_name(f"uninterrupted{suffix}")).read_text()
    )
    assert record.frequencies.model_dump() == expected["frequencies"]
    assert record.counts.model_dump() == expected["counts"] | {"rescored": 1}
    assert record.input.content_hash == expected["input"]["content_hash"]


def test_update_keeps_row_of_removed_file(job, capsys):
    assert job.score() == 0
    rows = job.read_rows()
    (job.image_directory / "0003.png").rename(job.image_directory.with_name("archived.png"))
    assert job.score() == 0
    assert "Nothing to do" in capsys.readouterr().out

    shutil.copy(job.image_directory / "0000.png", job.image_directory / "late.png")
    assert job.score() == 0
    assert job.read_rows()[:-1] == rows
    assert job.list_files() == ["results.csv", "results.csv.run.json"]


def test_update_accepts_new_manifest_rows_and_late_files(job, capsys):
    manifest = job.image_directory / "list.csv"
    manifest.write_text("path,case\n0000.png,007\nlate.png,=A1\ntypo.png,9\n")
    assert job.score("--max-failures", 1, source=manifest) == 0
    shutil.copy(job.image_directory / "0005.png", job.image_directory / "late.png")
    manifest.write_text("path,case\n0000.png,007\nlate.png,=A1\n0001.png,9\n0001.png,10\n")

    assert job.score(source=manifest) == 0

    assert job.server.described_count == 3
    assert [row["case"] for row in job.read_rows()] == ["007", "'=A1", "9", "10"]
    assert get_reason_codes(job) == {}
    manifest.write_text("path,case\n0002.png,11\n")
    assert job.score(source=manifest) == 2
    assert "has lost or changed the rows of 0000.png" in capsys.readouterr().err


def test_update_keeps_row_of_every_correction(job):
    assert job.score() == 0
    for row in job.read_rows()[:2]:
        case = {key: row[key] for key in ("path", "sha256", "model_version")}
        changes = [FieldChange(field="diagnosis", new=f"seen in {row['path']}")]
        CorrectionLog(job.output_path).append(CorrectionEntry(who="user", changes=changes, **case))
    corrections = get_corrections_path(job.output_path).read_bytes()
    shutil.copy(job.image_directory / "0005.png", job.image_directory / "0000.png")

    assert job.score() == 0

    def list_diagnoses(results):
        cases = ReviewSession.open(results)
        return [cases.get_case(index).review_state.diagnosis for index in range(2)]

    assert get_corrections_path(job.output_path).read_bytes() == corrections
    assert list_diagnoses(job.output_path) == [None, "seen in 0001.png"]
    (archived,) = job.output_path.parent.glob("results.csv.superseded/*/results.csv")
    assert list_diagnoses(archived) == ["seen in 0000.png", "seen in 0001.png"]


def test_update_does_not_replace_edited_results(job):
    fhir = job.output_path.with_name("fhir.ndjson")
    assert job.score("--fhir", fhir) == 0
    resources = fhir.read_bytes()
    job.add_images(1)
    job.after_each_pass(lambda _: job.output_path.write_text("edited"))

    assert job.score() == job.score() == 2
    assert (job.output_path.read_text(), fhir.read_bytes()) == ("edited", resources)

    job.output_path.rename(job.output_path.with_name("edited.csv"))
    fhir.unlink()
    assert job.score() == 0
    assert (len(job.read_rows()), job.server.described_count) == (13, 13)


def test_update_extends_clinical_outputs(job):
    reports, fhir = job.output_path.with_name("reports"), job.output_path.with_name("fhir.ndjson")
    for number in (1, 2):
        (job.image_directory / f"IM{number}").write_bytes(
            make_dicom(SOPInstanceUID=f"1.2.{number}")
        )
    assert job.score("--dicom-sr", reports, "--fhir", fhir) == 0
    old_lines, old_reports = fhir.read_text().splitlines(), set(reports.iterdir())
    (job.image_directory / "IM2").write_bytes(make_dicom(~GRAYSCALE_PIXELS, SOPInstanceUID="1.2.2"))
    (job.image_directory / "IM3").write_bytes(make_dicom(SOPInstanceUID="1.2.3.3"))
    (job.image_directory / "IM1").unlink()

    assert job.score() == 0  # the outputs are those of the run record

    def get_image_uid(path):
        (study,) = pydicom.dcmread(path).CurrentRequestedProcedureEvidenceSequence
        return study.ReferencedSeriesSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID

    assert sorted(map(get_image_uid, reports.iterdir())) == ["1.2.1", "1.2.2", "1.2.3.3"]
    assert job.read_record().dicom_sr.written == 3
    (superseded,) = old_reports - set(reports.iterdir())
    assert len(list(job.output_path.parent.glob(f"*.superseded/*/{superseded.name}"))) == 1
    lines = fhir.read_text().splitlines()
    assert lines[:-4] == old_lines[:-2]
    keys = Counter(tuple(i["value"] for i in json.loads(line)["identifier"][:2]) for line in lines)
    assert keys == {(row["path"], row["sha256"]): 2 for row in job.read_rows()}


def test_update_extends_results_without_reason_code_and_model_hash(job):
    assert job.score() == 0
    rows = job.read_rows()
    rows[3] |= {"status": "failed", "reason": "damaged"}  # how a MemoryError was recorded
    columns = dict.fromkeys(list(rows[0])[:-2], str)
    get_table_writer(job.output_path)(
        job.output_path, columns, ([row[name] for name in columns] for row in rows)
    )
    record = job.read_record().model_copy(update={"results_sha256": hash_file(job.output_path)})
    record.write_json(get_run_record_path(job.output_path))
    job.add_images(1)

    assert job.score() == 0

    assert job.server.described_count == 14
    assert job.output_path.read_bytes() == job.score_uninterrupted()


def test_rejected_and_out_of_memory_images_are_reported_and_retried(job, capsys):
    preprocess_source, settings = batching.preprocess_source, read_manifest(job.model).image
    rejected_url = to_data_url(preprocess_source(job.image_directory / "0004.png", settings).pixels)
    job.server.rejected[rejected_url] = FakeResponse(400, '{"error": "bad image"}')
    no_memory = PreprocessedImage(None, "out of memory", reason_code="out_of_memory")
    job.monkeypatch.setattr(
        batching,
        "preprocess_source",
        lambda path, *options: (
            no_memory if path.name == "0007.png" else preprocess_source(path, *options)
        ),
    )

    assert job.score("--max-failures", 1) == 7
    assert get_reason_codes(job) == {"0004.png": "vlm_rejected", "0007.png": "out_of_memory"}
    stderr = capsys.readouterr().err
    assert "0004.png (" in stderr
    assert "0007.png (out of memory)" in stderr

    assert job.score() == 7  # the child process has enough memory
    assert get_reason_codes(job) == {"0004.png": "vlm_rejected"}
    job.server.rejected.clear()
    initial_count = job.server.described_count
    assert job.score() == 0
    assert (get_reason_codes(job), job.server.described_count) == ({}, initial_count + 1)
