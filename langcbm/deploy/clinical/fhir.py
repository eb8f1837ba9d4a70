"""Converts one prediction to FHIR R4 resources.

The patient, the study and the model are referenced by identifier. Separate resources for them would
repeat across inputs, and would duplicate those on the hospital's server.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from langcbm.concepts.schema import Schema
from langcbm.deploy.clinical.findings import (
    CONFIDENCE_TERM,
    DESCRIPTION_TERM,
    REPORT_TERM,
    SUGGESTED_LABEL_TERM,
    ClinicalFindings,
    CodedTerm,
    ModelId,
    build_clinical_findings,
    derive_uuid,
)
from langcbm.deploy.clinical.header import DicomIdentity
from langcbm.prediction import Prediction
from langcbm.scoring.results import escape_path

FhirElement = dict[str, Any]

_CODE_SYSTEM = "urn:langcbm:code"
_HL7_CODE_SYSTEMS = "http://terminology.hl7.org/CodeSystem"


def build_fhir_resources(
    header: DicomIdentity | None,
    name: str,
    ids: Mapping[str, str],
    prediction: Prediction,
    schema: Schema,
    model: ModelId,
) -> list[FhirElement]:
    """Return an Observation and its DiagnosticReport, or a cancelled report if the input failed.

    `header` is None unless the input is a DICOM image. `name` is the input's name, and `ids` holds
    its cells in a manifest.
    """
    name = escape_path(name)
    findings = build_clinical_findings(prediction, schema)
    key = (name, sorted(ids.items()), prediction.sha256, model)
    common_fields = {
        "meta": {"tag": [_build_coding(findings.status)]},
        "identifier": _build_identifiers(name, ids, prediction.sha256, model),
        "status": "cancelled" if prediction.status == "failed" else "preliminary",
        "code": _build_codeable_concept(REPORT_TERM),
        **(_build_subject_and_date(header) if header else {}),
    }
    report: FhirElement = {
        **_build_resource_id("DiagnosticReport", key),
        **common_fields,
        "conclusion": findings.notice,
    }
    studies = [_build_study_reference(header)] if header and header.study_uid else []
    report["imagingStudy"] = studies
    if prediction.status == "failed":
        return [_drop_empty_fields(report)]
    observation = {
        **_build_resource_id("Observation", key),
        **common_fields,
        **_build_result(findings),
        "device": {
            "type": "Device",
            "identifier": _build_identifier(f"model:{model.content_hash}", model.version),
        },
        "derivedFrom": studies,
    }
    report["result"] = [{"reference": f"Observation/{observation['id']}"}]
    report["conclusionCode"] = [_build_codeable_concept(findings.label)] if findings.label else []
    return [_drop_empty_fields(observation), _drop_empty_fields(report)]


def get_input_path(resource: FhirElement) -> str:
    """Return the `path` cell of the input for which `resource` was built."""
    system = _build_identifier("path", "")["system"]
    identifiers = resource.get("identifier", ())
    return next((str(i["value"]) for i in identifiers if i["system"] == system), "")


def _build_resource_id(kind: str, key: object) -> FhirElement:
    return {"resourceType": kind, "id": str(derive_uuid(kind, key))}


def _build_result(findings: ClinicalFindings) -> FhirElement:
    coded_pairs = [(SUGGESTED_LABEL_TERM, findings.suggested_label), *findings.concepts]
    components: list[FhirElement] = [
        {
            "code": _build_codeable_concept(name),
            "valueCodeableConcept": _build_codeable_concept(value),
        }
        for name, value in coded_pairs
        if value
    ]
    if findings.confidence is not None:
        quantity = {
            "value": findings.confidence,
            "system": "http://unitsofmeasure.org",
            "code": "1",
        }
        components.append(
            {"code": _build_codeable_concept(CONFIDENCE_TERM), "valueQuantity": quantity}
        )
    if findings.description.strip():
        components.append(
            {"code": _build_codeable_concept(DESCRIPTION_TERM), "valueString": findings.description}
        )
    absent_reason = {**_build_hl7_concept("data-absent-reason", "unknown"), "text": findings.notice}
    return {
        "category": [_build_hl7_concept("observation-category", "imaging")],
        "valueCodeableConcept": _build_codeable_concept(findings.label) if findings.label else None,
        "dataAbsentReason": None if findings.label else absent_reason,
        "note": [{"text": findings.notice}],
        "component": components,
    }


def _build_subject_and_date(header: DicomIdentity) -> FhirElement:
    assigner = {"display": header.issuer} if header.issuer else None
    identifier = _drop_empty_fields({"value": header.patient_id, "assigner": assigner})
    return {
        "subject": {"type": "Patient", "identifier": identifier} if header.patient_id else None,
        # Without its time, since FHIR requires a time zone and DICOM seldom gives one.
        "effectiveDateTime": header.study_date and header.study_date.isoformat(),
    }


def _build_study_reference(header: DicomIdentity) -> FhirElement:
    identifier = {"system": "urn:dicom:uid", "value": f"urn:oid:{header.study_uid}"}
    return {"type": "ImagingStudy", "identifier": identifier}


def _build_identifiers(
    name: str, ids: Mapping[str, str], sha256: str | None, model: ModelId
) -> list[FhirElement]:
    values = {"path": name, "sha256": sha256 or "", "model_hash": model.content_hash}
    values |= {f"column:{quote(column, safe='')}": cell for column, cell in ids.items()}
    return [_build_identifier(kind, value) for kind, value in values.items() if value.strip()]


def _build_identifier(kind: str, value: str) -> FhirElement:
    return {"system": f"urn:langcbm:{kind}", "value": value}


def _build_codeable_concept(term: CodedTerm) -> FhirElement:
    return {"coding": [_build_coding(term)], "text": term.meaning}


def _build_coding(term: CodedTerm) -> FhirElement:
    return {"system": _CODE_SYSTEM, "code": term.code, "display": term.meaning}


def _build_hl7_concept(system: str, code: str) -> FhirElement:
    return {"coding": [{"system": f"{_HL7_CODE_SYSTEMS}/{system}", "code": code}]}


def _drop_empty_fields(element: FhirElement) -> FhirElement:
    """FHIR's JSON allows no nulls and no empty lists."""
    return {key: value for key, value in element.items() if value}
