"""Reads the patient, study and instance of a DICOM file. No other code reads patient fields."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from langcbm.errors import LangCBMError
from langcbm.images.source import (
    UnreadableImageError,
    hash_source,
    is_dicom,
    is_non_image_dicom,
    read_file,
    read_file_signature,
)


class InputChangedError(LangCBMError):
    """A file is missing or has changed since it was scored."""


@dataclass(frozen=True, slots=True, repr=False)
class DicomIdentity:
    """A parsed header, with "" for absent text. It has no repr, so that it stays out of logs."""

    patient_id: str
    issuer: str
    patient_name: str
    birth_date: date | None
    sex: str
    accession_number: str
    study_id: str
    study_date: date | None
    study_time: str
    study_uid: str
    series_uid: str
    class_uid: str
    instance_uid: str


def read_dicom_identity(source: Path, sha256: str | None) -> DicomIdentity | None:
    """Return the header of `source`, or None unless it is a DICOM image with a readable header.

    Raises:
        InputChangedError: if `sha256` is given and the file is unreadable or is a DICOM file with
            another hash, since the result could then be filed under another patient.
    """
    signature = read_file_signature(source)
    if signature is None and sha256:
        raise InputChangedError(
            f"{source} was scored, but can no longer be read. Restore the file."
        )
    if signature is None or not is_dicom(signature) or is_non_image_dicom(signature):
        return None
    with suppress(UnreadableImageError, MemoryError):  # the prediction gives the reason
        content = read_file(source)
        if sha256 and hash_source(content) != sha256:
            raise InputChangedError(f"{source} has changed since it was scored. Score it again.")
        return _parse_header(content)
    return None


def _parse_header(content: bytes) -> DicomIdentity:
    from langcbm.images.dicom.dataset import read_dicom, redact_dicom_errors

    header = read_dicom(content, include_pixels=False)

    def get_text(keyword: str) -> str:
        return str(header.get(keyword) or "").strip()

    with redact_dicom_errors("its DICOM header is damaged"):
        return DicomIdentity(
            patient_id=get_text("PatientID"),
            issuer=get_text("IssuerOfPatientID"),
            patient_name=get_text("PatientName"),
            birth_date=_parse_date(get_text("PatientBirthDate")),
            sex=get_text("PatientSex"),
            accession_number=get_text("AccessionNumber"),
            study_id=get_text("StudyID"),
            study_date=_parse_date(get_text("StudyDate")),
            study_time=get_text("StudyTime"),
            study_uid=get_text("StudyInstanceUID"),
            series_uid=get_text("SeriesInstanceUID"),
            class_uid=get_text("SOPClassUID"),
            instance_uid=get_text("SOPInstanceUID"),
        )


def _parse_date(value: str) -> date | None:
    try:
        return date.fromisoformat(value.replace(".", "-"))  # older equipment writes 1999.12.31
    except ValueError:
        return None
