"""fhir.resources reads the resources back. Its R4B models equal R4's in the elements used."""

import json
from dataclasses import replace

import pytest
from fhir.resources.R4B import get_fhir_model_class

from langcbm import Prediction
from langcbm.deploy.clinical.fhir import build_fhir_resources
from langcbm.deploy.clinical.findings import ModelId
from langcbm.deploy.clinical.header import read_dicom_identity

MODEL = ModelId("shapes/1", "a" * 64)
SAME_NAME = ModelId("shapes/1", "b" * 64)


@pytest.fixture
def export(image, schema):
    def export(prediction, name="IM1", model=MODEL, source=image, **ids):
        header = read_dicom_identity(source, prediction.sha256)
        resources = build_fhir_resources(header, name, ids, prediction, schema, model)
        text = json.dumps(resources, ensure_ascii=False).encode()
        assert not any(empty in text for empty in (b"null", b"[]", b"{}", b'""'))
        return [get_fhir_model_class(r["resourceType"]).model_validate(r) for r in json.loads(text)]

    return export


def list_coded_components(observation):
    parts = [part for part in observation.component if part.valueCodeableConcept]
    return [(part.code.text, part.valueCodeableConcept.text) for part in parts]


def test_resources_reference_patient_study_and_model(export, scored):
    observation, report = export(scored, **{"Case no": "007", "ward": ""})
    assert report.result[0].reference == f"Observation/{observation.id}"
    assert observation.valueCodeableConcept.text == report.conclusionCode[0].text == "naevus"
    assert list_coded_components(observation) == [
        ("colour", "light blue"),
        ("bar", "no"),
        ("spots", "red"),
        ("spots", "yellow"),
    ]
    assert observation.device.identifier.value == "shapes/1"
    assert report.imagingStudy[0].identifier.value == "urn:oid:1.2.3"
    for resource in (observation, report):
        assert (resource.status, str(resource.effectiveDateTime)) == ("preliminary", "2024-02-29")
        assert resource.subject.identifier.value == "007"
        assert "Zyxwv" not in resource.model_dump_json()
        assert {i.system: i.value for i in resource.identifier} == {
            "urn:langcbm:path": "IM1",
            "urn:langcbm:sha256": scored.sha256,
            "urn:langcbm:model_hash": MODEL.content_hash,
            "urn:langcbm:column:Case%20no": "007",
        }


def test_resource_ids_repeat_only_for_same_input_and_model(export, scored):
    variants = [{}, {}, {"name": "b\udcff"}, {"case": "8"}]
    variants += [{"model": MODEL._replace(version="shapes/2")}, {"model": SAME_NAME}]
    ids = [resource.id for variant in variants for resource in export(scored, **variant)]
    assert ids[:2] == ids[2:4]
    assert len(set(ids)) == 10
    first, second = (export(scored, model=model)[0].device for model in (MODEL, SAME_NAME))
    assert first.identifier != second.identifier


def test_suggested_label_is_not_the_observation_value(export, scored):
    low_confidence = replace(
        scored, status="review", reason="low confidence", concepts={"spots": ()}
    )
    observation, report = export(low_confidence)
    assert (observation.valueCodeableConcept, report.conclusionCode) == (None, None)
    assert list_coded_components(observation) == [
        ("Suggested label, not a result", "naevus"),
        ("spots", "none"),
    ]
    assert report.conclusion == "NEEDS REVIEW by a person: low confidence"
    assert observation.dataAbsentReason.text == report.conclusion


def test_ood_image_gets_only_a_notice(export, scored):
    for resource in export(replace(scored, status="review", foreign=True)):
        assert resource.meta.tag[0].code == "status=review"
        assert not any(word in resource.model_dump_json() for word in ("naevus", "light blue"))


def test_non_dicom_input_has_no_subject(export, scored, tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n")
    assert [r.subject for r in export(scored, source=tmp_path / "a.png")] == [None, None]
    (report,) = export(Prediction("failed", "not a file"), name="", source=tmp_path)
    assert (report.status, report.result) == ("cancelled", None)
