"""highdicom writes the reports, and plain pydicom reads them back."""

import logging
import os
import warnings
from dataclasses import replace

import pytest
from pydicom import dcmread

from langcbm import LangCBMError, Prediction
from langcbm.deploy.clinical.findings import ModelId
from langcbm.deploy.clinical.header import read_dicom_identity
from langcbm.deploy.clinical.structured_report import write_structured_report
from tests.dicom_files import make_dicom

MODEL = ModelId("shapes/1", "a" * 64)


@pytest.fixture
def write_report(image, schema, tmp_path):
    def write_report(prediction, model=MODEL):
        header = read_dicom_identity(image, prediction.sha256)
        directory = tmp_path / "reports"
        return header and write_structured_report(header, prediction, schema, model, directory)

    return write_report


def iter_content_items(item):
    """Yield the name and value of each content item below `item`."""
    for child in item.get("ContentSequence", []):
        name = child.ConceptNameCodeSequence[0].CodeMeaning
        if child.ValueType == "CODE":
            yield name, child.ConceptCodeSequence[0].CodeMeaning
        elif child.ValueType == "TEXT":
            yield name, child.TextValue
        elif child.ValueType == "NUM":
            yield name, float(child.MeasuredValueSequence[0].NumericValue)
        elif child.ValueType == "IMAGE":
            yield "image", child.ReferencedSOPSequence[0].ReferencedSOPInstanceUID
        yield from iter_content_items(child)


def test_report_holds_result_in_study_of_its_image(write_report, scored):
    report = dcmread(write_report(scored))
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    assert (report.VerificationFlag, report.PreliminaryFlag) == ("UNVERIFIED", "PRELIMINARY")
    assert (report.PatientName, report.PatientID) == ("Müller^Zyxwv", "007")
    assert (report.IssuerOfPatientID, report.StudyInstanceUID) == ("Ward 9", "1.2.3")
    assert report.SeriesInstanceUID != "1.2.3.4"
    assert set(iter_content_items(report)) >= {
        ("Finding", "naevus"),
        ("Probability that the label is right", 0.9877),
        *(("colour", "light blue"), ("bar", "no"), ("spots", "red"), ("spots", "yellow")),
        ("Description", scored.description),
        ("Algorithm Version", "shapes/1"),
        ("Algorithm Parameters", f"model_hash={MODEL.content_hash}"),
        ("image", "1.2.3.4.5"),
    }


def test_report_file_is_deterministic_for_each_result(write_report, scored):
    path = write_report(scored)
    first = path.read_bytes()
    assert (write_report(scored), path.read_bytes()) == (path, first)
    assert write_report(replace(scored, confidence=0.9871)) == path
    others = {
        write_report(scored, MODEL._replace(version="shapes/2")),
        write_report(replace(scored, label="melanoma")),
    }
    assert set(path.parent.iterdir()) == {path, *others}
    assert len({dcmread(file).SOPInstanceUID for file in path.parent.iterdir()}) == 3


def test_models_with_same_name_have_disjoint_uids(write_report, scored):
    uids = []
    for model in (MODEL, MODEL._replace(content_hash="b" * 64)):
        values = (e.value for e in dcmread(write_report(scored, model)).iterall() if e.VR == "UI")
        uids.append({value for value in values if value.startswith("2.25.")})
    assert len(uids[0]) == 4  # series, instance, observer and tracking
    assert uids[0].isdisjoint(uids[1])


def test_suggested_label_is_not_a_finding(write_report, scored):
    report = dcmread(write_report(replace(scored, status="review", reason="low confidence")))
    values_by_name = dict(iter_content_items(report))
    assert "Finding" not in values_by_name
    assert values_by_name["Suggested label, not a result"] == "naevus"
    assert values_by_name["Notice"] == "NEEDS REVIEW by a person: low confidence"
    assert report.CompletionFlag == "PARTIAL"


def test_ood_or_failed_image_gets_only_a_notice(write_report, scored):
    content = write_report(replace(scored, status="review", foreign=True)).read_bytes()
    assert b"NEEDS REVIEW" in content
    assert not any(word in content for word in (b"naevus", b"light blue", b"Probability"))
    failed = dcmread(write_report(Prediction("failed", "holds 2 frames")))
    assert dict(iter_content_items(failed))["Notice"].endswith("could not be read: holds 2 frames")


def test_long_label_with_backslash_is_one_valid_code(write_report, scored):
    label = "T\\B  cell\n" + "é" * 70
    values_by_name = dict(iter_content_items(dcmread(write_report(replace(scored, label=label)))))
    assert values_by_name["Finding"] == "T/B cell " + "é" * 27


def test_invalid_header_values_give_report_and_are_not_logged(write_report, scored, image, caplog):
    invalid_fields = {"PatientSex": "Zyxwv", "PatientBirthDate": "Zyxwv", "StudyTime": "25:61"}
    image.write_bytes(make_dicom(PatientName="Zyxwv", PatientID="Zyxwv" * 20, **invalid_fields))
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.DEBUG):
        warnings.simplefilter("always")
        path = write_report(replace(scored, sha256=None))
    assert "Zyxwv" not in caplog.text + "".join(str(warning.message) for warning in caught)
    report = dcmread(path)
    assert (report.PatientName, report.PatientSex, report.ContentDate) == ("Zyxwv", "", "19700101")


@pytest.mark.parametrize(
    "content", [b"\x89PNG\r\n", make_dicom()[:140], make_dicom(StudyInstanceUID=None)]
)
def test_image_without_uids_gets_no_report(write_report, image, content):
    image.write_bytes(content)
    assert write_report(Prediction("failed")) is None


def test_changed_or_missing_file_raises_before_report_is_written(write_report, scored, image):
    image.write_bytes(make_dicom(PatientID="008"))
    with pytest.raises(LangCBMError, match="has changed since it was scored"):
        write_report(scored)
    image.unlink()
    with pytest.raises(LangCBMError, match="can no longer be read"):
        write_report(scored)


def test_full_disk_leaves_no_report_file(write_report, scored, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_report(scored)
    assert not list((tmp_path / "reports").iterdir())
