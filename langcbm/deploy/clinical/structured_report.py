"""Writes one prediction as a DICOM Structured Report (TID 1500) in its image's study.

Importing this module requires highdicom, from the `dicom-sr` extra.
"""

import io
import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from highdicom import sr
from pydicom import Dataset

from langcbm.concepts.schema import Schema
from langcbm.deploy.clinical.findings import (
    CONFIDENCE_TERM,
    DESCRIPTION_TERM,
    NOTICE_TERM,
    REPORT_TERM,
    STATUS_TERM,
    SUGGESTED_LABEL_TERM,
    ClinicalFindings,
    CodedTerm,
    ModelId,
    build_clinical_findings,
    derive_dicom_uid,
)
from langcbm.deploy.clinical.header import DicomIdentity
from langcbm.files import atomic_write
from langcbm.images.dicom.dataset import redact_dicom_errors
from langcbm.prediction import Prediction

_CODING_SCHEME = "99LANGCBM"  # 99 marks a private scheme
_SERIES_NUMBER = 9000
_MAX_MEANING_BYTES = 64
_TIME_PATTERN = re.compile(r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?")
_DEVICE = sr.CodedConcept("121007", "DCM", "Device")
_NO_UNITS = sr.CodedConcept("1", "UCUM", "no units")


def write_structured_report(
    header: DicomIdentity, prediction: Prediction, schema: Schema, model: ModelId, directory: Path
) -> Path | None:
    """Write `directory/<SOP Instance UID>.dcm` atomically. A repeated call gives the same bytes.

    The caller syncs `directory`, once for all reports.
    Returns None if `header` lacks a UID that is needed to reference the image.

    Raises:
        DecoderError: if `header` holds values from which no report can be built.
        OSError: if `directory` cannot be written.
    """
    if not (header.study_uid and header.series_uid and header.class_uid and header.instance_uid):
        return None
    content = io.BytesIO()
    with redact_dicom_errors("its DICOM header is too damaged to make a report from"):
        findings = build_clinical_findings(prediction, schema)
        report = _build_measurement_report(header, prediction.sha256, findings, model)
        report.save_as(content, enforce_file_format=True)
    path = directory / f"{report.SOPInstanceUID}.dcm"
    with atomic_write(path, sync_parent=False) as temporary_path:
        temporary_path.write_bytes(content.getvalue())
    return path


def find_superseded_reports(
    header: DicomIdentity, previous: Prediction, schema: Schema, model: ModelId, directory: Path
) -> list[Path]:
    """Return the reports in `directory` that give `previous` for the instance in `header`.

    If the input file now holds another DICOM instance, the old report remains valid for its image.
    """
    uids = _list_report_uids(
        header, previous.sha256, build_clinical_findings(previous, schema), model
    )
    return [path for uid in uids if (path := directory / f"{uid}.dcm").exists()]


def _build_measurement_report(
    header: DicomIdentity, sha256: str | None, findings: ClinicalFindings, model: ModelId
) -> Dataset:
    """One series for each source series and model; one instance for each file and result."""
    series, instance = _build_uid_keys(header, sha256, findings, model)
    evidence = _build_evidence(header)
    observer = sr.DeviceObserverIdentifyingAttributes(
        uid=derive_dicom_uid("model", *model), name=f"LangCBM {model.version}"
    )
    content = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=sr.ObserverContext(_DEVICE, observer)),
        procedure_reported=_build_coded_concept(REPORT_TERM),
        imaging_measurements=[
            _build_measurement_group(header, findings, model, derive_dicom_uid("group", *instance))
        ],
    )
    report: Dataset = sr.ComprehensiveSR(
        evidence=[evidence],
        content=content[0],
        series_instance_uid=derive_dicom_uid(*series),
        series_number=_SERIES_NUMBER,
        sop_instance_uid=derive_dicom_uid(*instance),
        instance_number=1,
        manufacturer="LangCBM",
        series_description="LangCBM, not verified",
        is_complete=findings.label is not None,
        specific_character_set="ISO_IR 192",
        # The time of writing would make each copy of a report differ under one UID.
        content_date=evidence.StudyDate or "19700101",
        content_time=evidence.StudyTime or "000000",
    )
    del (
        report.InstanceCreationDate,
        report.InstanceCreationTime,
        report.ContributingEquipmentSequence,
    )
    return report


def _list_report_uids(
    header: DicomIdentity, sha256: str | None, findings: ClinicalFindings, model: ModelId
) -> list[str]:
    """Return the SOP Instance UIDs that a report of this result may have been written with.

    Reports without `model_hash` have UIDs that were derived from the version alone.
    """
    keys = (_build_uid_keys(header, sha256, findings, parts) for parts in (model, [model.version]))
    return [derive_dicom_uid(*instance) for _, instance in keys]


def _build_uid_keys(
    header: DicomIdentity, sha256: str | None, findings: ClinicalFindings, model_key: Sequence[str]
) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """Return what the series UID and the instance UID are derived from."""
    series = ("series", header.study_uid, header.series_uid, *model_key)
    return series, (*series, header.instance_uid, sha256, findings.uid_key)


def _build_measurement_group(
    header: DicomIdentity, findings: ClinicalFindings, model: ModelId, uid: str
) -> sr.MeasurementsAndQualitativeEvaluations:
    evaluations = [(STATUS_TERM, findings.status), *findings.concepts]
    if findings.suggested_label:
        evaluations.insert(1, (SUGGESTED_LABEL_TERM, findings.suggested_label))
    measurements = []
    if findings.confidence is not None:
        measurements.append(
            sr.Measurement(_build_coded_concept(CONFIDENCE_TERM), findings.confidence, _NO_UNITS)
        )
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(uid, findings.status.meaning),
        finding_type=_build_coded_concept(findings.label) if findings.label else None,
        algorithm_id=sr.AlgorithmIdentification(
            "LangCBM", model.version, parameters=[f"model_hash={model.content_hash}"]
        ),
        measurements=measurements,
        qualitative_evaluations=[
            sr.QualitativeEvaluation(_build_coded_concept(name), _build_coded_concept(value))
            for name, value in evaluations
        ],
        source_images=[sr.SourceImageForMeasurementGroup(header.class_uid, header.instance_uid)],
    )
    for name, text in (
        (NOTICE_TERM, findings.notice),
        (DESCRIPTION_TERM, findings.description),
    ):
        if text:
            group[0].ContentSequence.append(
                sr.TextContentItem(_build_coded_concept(name), text, "CONTAINS")
            )
    return group


def _build_coded_concept(term: CodedTerm) -> sr.CodedConcept:
    """A backslash would split the value in two. The meaning may be truncated, but not the code."""
    code, meaning = (text.replace("\\", "/") for text in (term.code, term.meaning))
    meaning = meaning.encode()[:_MAX_MEANING_BYTES].decode(errors="ignore")
    return sr.CodedConcept(code, _CODING_SCHEME, meaning)


def _build_evidence(header: DicomIdentity) -> Dataset:
    """Copy only the fields that identify the patient and study. Invalid values are left empty."""
    time = header.study_time.replace(":", "")
    evidence = Dataset()
    evidence.PatientID = header.patient_id
    evidence.PatientName = header.patient_name
    evidence.PatientBirthDate = _format_date(header.birth_date)
    evidence.PatientSex = header.sex if header.sex in ("M", "F", "O") else ""
    evidence.AccessionNumber = header.accession_number
    evidence.StudyID = header.study_id
    evidence.StudyDate = _format_date(header.study_date)
    evidence.StudyTime = time if _TIME_PATTERN.fullmatch(time) else ""
    evidence.StudyInstanceUID = header.study_uid
    evidence.SeriesInstanceUID = header.series_uid
    evidence.SOPClassUID = header.class_uid
    evidence.SOPInstanceUID = header.instance_uid
    if header.issuer:
        evidence.IssuerOfPatientID = header.issuer
    return evidence


def _format_date(day: date | None) -> str:
    return day.isoformat().replace("-", "") if day else ""
