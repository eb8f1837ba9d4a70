import json
import os
import shutil
import stat
from unittest.mock import Mock

import pyarrow.parquet
import pydicom
import pytest
from PIL import Image

import langcbm
from langcbm.deploy.batch import run
from langcbm.deploy.batch.job import Job
from langcbm.deploy.batch.run import run_job
from langcbm.scoring.metrics import PredictionFrequencies
from langcbm.scoring.results import build_result_row
from tests.dicom_files import make_dicom
from tests.tiny import SCHEMA


def test_job_writes_one_row_per_input_equal_to_python_api(tiny_bundle, tiny_images, tmp_path):
    images = shutil.copytree(tiny_images, tmp_path / "in/ward").parent
    (images / "=1+1.jpg").write_text("text")
    (images / ".DS_Store").touch()
    model = langcbm.load(tiny_bundle)
    names = ["=1+1.jpg", *sorted(f"ward/{path.name}" for path in tiny_images.iterdir())]
    predictions = model.predict([images / name for name in names])

    record = run_job(Job(images, str(tiny_bundle), tmp_path / "out/results.jsonl")).record

    rows = [json.loads(line) for line in record.results.read_text().splitlines()]
    pairs = zip(names, predictions, strict=True)
    assert rows == [
        build_result_row(name, prediction, SCHEMA, model.version, model.content_hash)
        for name, prediction in pairs
    ]
    assert list(rows[0]) == [
        *("path", "status", "reason", "label", "confidence", "description"),
        *(f"{kind}.{g}" for g in ("colour", "bar", "spots") for kind in ("concept", "probability")),
        *("sha256", "model_version", "top_concepts", "foreign", "doubts"),
        *("reason_code", "model_hash"),
    ]
    counts = record.counts
    assert (counts.inputs, counts.failed, counts.skipped) == (len(names), 1, 1)
    assert counts.scored == sum(p.status == "scored" for p in predictions) > 0
    assert counts.scored + counts.review + counts.failed == counts.inputs
    assert record.frequencies == PredictionFrequencies.from_predictions(predictions)
    assert record.drift == []
    assert record.inference == (model.inference_config,)
    assert (record.input.root, record.model.pinned) == (images, str(tiny_bundle))
    assert record.model.content_hash == model.bundle.manifest.content_hash


def test_single_class_job_reports_drift(tiny_bundle, tiny_examples, tmp_path):
    example = next(e for e in tiny_examples if e.label == "leaf")
    for number in range(40):
        shutil.copy(example.image, tmp_path / f"{number}.png")

    result = run_job(Job(tmp_path, str(tiny_bundle), tmp_path / "results.csv"))

    observed = {drift.name: drift.found for drift in result.record.drift}
    assert observed["leaf"] == observed["colour=light green"] == 1
    assert "Drift from the validation data" in str(result)


def test_manifest_rows_and_ids_are_kept_when_column_names_collide(job):
    job.add_images(2)
    manifest = job.image_directory.with_name("list.csv")
    manifest.write_text(
        "file,Label,case\nimages/0000.png,mine,007\nimages/0001.png,=A1,8\nimages/0000.png,,NA\n"
    )

    assert job.score("--image-column", "file", source=manifest) == 0

    assert sorted((r["path"], r["input.Label"], r["case"]) for r in job.read_rows()) == [
        ("images/0000.png", "", "NA"),
        ("images/0000.png", "mine", "007"),
        ("images/0001.png", "'=A1", "8"),
    ]
    assert job.server.described_count == 2
    assert job.read_record().input.id_columns == {"input.Label": "Label", "case": "case"}
    manifest.write_text(manifest.read_text().replace("007", "7"))
    assert job.score("--image-column", "file", source=manifest) == 2


def test_outputs_in_input_directory_are_excluded_and_non_utf8_names_escaped(job, capsys):
    job.add_images(2)
    (job.image_directory / "0000.png").rename(job.image_directory / os.fsdecode(b"caf\xe9.png"))
    options = (
        "--out",
        job.image_directory / "results.parquet",
        "--fhir",
        job.image_directory / "resources",
    )

    assert job.score(*options) == job.score(*options) == 0

    assert "Nothing to do" in capsys.readouterr().out
    paths = pyarrow.parquet.read_table(options[1])["path"].to_pylist()
    assert paths == ["0001.png", "caf\\udce9.png"]


def test_patient_fields_appear_only_in_clinical_outputs(job, capsys):
    job.add_images(1)
    patient = {"PatientName": "Planted^Name", "PatientID": "planted-7"}
    (job.image_directory / "scan").write_bytes(make_dicom(**patient))
    reports, fhir = (
        job.image_directory.with_name("reports"),
        job.image_directory.with_name("fhir.ndjson"),
    )

    assert job.score("--dicom-sr", reports, "--fhir", fhir) == 0

    (report,) = reports.iterdir()
    assert pydicom.dcmread(report).PatientName == "Planted^Name"
    assert job.read_record().dicom_sr.written == 1
    kinds = [json.loads(line)["resourceType"] for line in fhir.read_text().splitlines()]
    assert kinds == ["Observation", "DiagnosticReport"] * 2
    assert "planted-7" in fhir.read_text()
    others = [
        *capsys.readouterr(),
        *(path.read_text() for path in job.output_path.parent.iterdir()),
    ]
    assert "planted" not in "".join(others).lower()


def test_file_replaced_during_export_gets_report_only_after_rescoring(job, capsys):
    job.image_directory.mkdir()
    scan, write_outputs = job.image_directory / "scan", run.write_temporary_outputs
    scan.write_bytes(make_dicom(PatientID="first"))
    second, reports = make_dicom(PatientID="second"), job.image_directory.with_name("reports")

    def replace_the_scan(*arguments):
        scan.write_bytes(second)
        return write_outputs(*arguments)

    job.monkeypatch.setattr(run, "write_temporary_outputs", replace_the_scan)
    assert job.score("--dicom-sr", reports) == 3
    assert "has changed since it was scored" in capsys.readouterr().err
    assert not any(reports.iterdir())

    assert job.score("--dicom-sr", reports, "--max-foreign", 1) == 0
    assert [pydicom.dcmread(path).PatientID for path in reports.iterdir()] == ["second"]
    assert job.read_record().counts.rescored == 1


def test_failed_report_is_recorded_and_does_not_block_results(job, monkeypatch, capsys):
    job.image_directory.mkdir()
    (job.image_directory / "scan").write_bytes(make_dicom())
    monkeypatch.setattr(
        "langcbm.deploy.clinical.structured_report._build_measurement_report",
        Mock(side_effect=ValueError),
    )

    assert (
        job.score("--dicom-sr", job.image_directory.with_name("reports"), "--max-foreign", 1) == 0
    )

    assert "1 could not be made" in capsys.readouterr().out
    (problem,) = job.read_record().dicom_sr.problems
    assert str(job.image_directory / "scan") in problem


def test_too_many_failures_exit_with_code_1(job, capsys):
    job.add_images(3)
    (job.image_directory / "broken.png").write_text("text")

    assert job.score() == 1
    assert "1 of 4 inputs could not be read" in capsys.readouterr().err
    assert len(job.read_rows()) == 4
    assert job.score() == 1
    assert job.score("--max-failures", 0.25) == 0


def test_too_many_ood_images_exit_with_code_6(job, capsys):
    job.add_images(2)
    for index in range(3):
        Image.effect_noise((40, 40), 80 + index).save(job.image_directory / f"noise-{index}.png")

    for _ in range(2):  # the second run finds the finished results
        assert job.score() == 6
        stdout, stderr = capsys.readouterr()
        assert "3 of those for review are foreign" in stdout
        assert "3 of 5 images are foreign" in stderr
    assert job.score("--max-foreign", 0.6) == 0


@pytest.mark.parametrize(
    ("umask", "file_mode", "directory_mode"), [("", 0o600, 0o700), ("007", 0o660, 0o770)]
)
def test_output_modes_follow_langcbm_umask(job, umask, file_mode, directory_mode):
    job.monkeypatch.setenv("LANGCBM_UMASK", umask)
    job.add_images(2)
    (job.image_directory / "scan").write_bytes(make_dicom())
    options = (
        "--dicom-sr",
        job.output_path.with_name("sr"),
        "--fhir",
        job.output_path.with_name("fhir.ndjson"),
    )
    modes = {}

    def record_modes(_=None):
        paths = [job.output_path.parent, *job.output_path.parent.rglob("*")]
        modes.update({path: (path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths})

    job.after_each_pass(record_modes)
    assert job.score(*options) == 0
    shutil.copy(job.image_directory / "0001.png", job.image_directory / "0000.png")
    assert job.score(*options) == 0
    record_modes()

    suffixes = {".csv", ".json", ".sqlite", ".sqlite-wal", ".lock", ".dcm", ".ndjson"}
    assert {path.suffix for path in modes} >= {*suffixes, ".superseded"}
    assert set(modes.values()) == {(False, file_mode), (True, directory_mode)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out results.xlsx", "must end in .csv, .jsonl or .parquet"),
        pytest.param("--out caf\udce9.csv", "is not UTF-8", id="Latin-1"),
        ("--out mine.csv", "exists already"),
        ("--fhir mine.csv", "exists already"),
        ("--fhir out/results.csv", "a file of their own"),
        ("--dicom-sr images/reports", "would be taken for images"),
        ("--cluster tcp://127.0.0.1:port", "is no address"),
    ],
)
def test_invalid_option_scores_and_changes_nothing(options, message, job, tmp_path, capsys):
    job.monkeypatch.chdir(tmp_path)
    job.add_images(1)
    (tmp_path / "mine.csv").write_text("corrected by hand")

    assert job.score(*options.split()) == 2

    assert message in capsys.readouterr().err
    assert job.server.request_count == 0
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"mine.csv", "0000.png"}
    assert (tmp_path / "mine.csv").read_text() == "corrected by hand"
