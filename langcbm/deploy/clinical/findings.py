"""The part of a prediction that enters a patient's record, coded alike for DICOM and FHIR.

Identifiers are derived from the content, so a repeated export has the same ones.
"""

import json
import uuid
from dataclasses import dataclass
from typing import NamedTuple

from langcbm.concepts.schema import Schema, to_value_tuple
from langcbm.prediction import Prediction, Status

_NAMESPACE = uuid.UUID("6f1c2b0e-54d7-4c0b-9a53-0d1f7c8e3a42")


class ModelId(NamedTuple):
    """Two registries can both hold a `version` such as NAME/1, so ids also depend on the hash."""

    version: str
    content_hash: str


@dataclass(frozen=True, slots=True)
class CodedTerm:
    """A private code, since a user's schema belongs to no standard terminology."""

    code: str
    meaning: str

    @classmethod
    def from_text(cls, code: str, meaning: str) -> "CodedTerm":
        """Both standards forbid line breaks and runs of spaces in a code."""
        return cls(" ".join(code.split()), " ".join(meaning.split()))


REPORT_TERM = CodedTerm("classification", "Automated image classification")
STATUS_TERM = CodedTerm("status", "Result status")
SUGGESTED_LABEL_TERM = CodedTerm("suggested-label", "Suggested label, not a result")
CONFIDENCE_TERM = CodedTerm("confidence", "Probability that the label is right")
DESCRIPTION_TERM = CodedTerm("description", "Description")
NOTICE_TERM = CodedTerm("notice", "Notice")

_STATUS_TERMS: dict[Status, CodedTerm] = {
    "scored": CodedTerm("status=scored", "Automated result, not verified by a person"),
    "review": CodedTerm("status=review", "NEEDS REVIEW by a person"),
    "failed": CodedTerm("status=failed", "NO RESULT, the image could not be read"),
}


@dataclass(frozen=True, slots=True)
class ClinicalFindings:
    status: CodedTerm
    reason: str = ""
    label: CodedTerm | None = None
    """Set only if the status is `scored`."""
    suggested_label: CodedTerm | None = None
    """The label of an image under review, which must not be mistaken for a result."""
    confidence: float | None = None
    description: str = ""
    concepts: tuple[tuple[CodedTerm, CodedTerm], ...] = ()
    """Group and value. An any-of group occurs once for each of its values."""

    @property
    def notice(self) -> str:
        return f"{self.status.meaning}: {self.reason}" if self.reason else self.status.meaning

    @property
    def uid_key(self) -> list[str]:
        """Identifies the result. It omits probabilities, whose last digits vary with hardware."""
        label = self.label or self.suggested_label
        return [self.status.code, label.code if label else "", self.description]


def build_clinical_findings(prediction: Prediction, schema: Schema) -> ClinicalFindings:
    status = _STATUS_TERMS[prediction.status]
    # An OOD image's concepts are as unreliable as its label, and would reveal that label.
    if prediction.foreign or prediction.status == "failed":
        return ClinicalFindings(status, prediction.reason)
    label = (
        CodedTerm.from_text(f"label={prediction.label}", prediction.label)
        if prediction.label
        else None
    )
    confidence = prediction.confidence if label else None
    return ClinicalFindings(
        status,
        prediction.reason,
        label=label if prediction.status == "scored" else None,
        suggested_label=label if prediction.status == "review" else None,
        confidence=None if confidence is None else round(confidence, 4),
        description=prediction.description,
        concepts=tuple(
            (
                CodedTerm.from_text(f"concept.{group}", group),
                CodedTerm.from_text(f"concept.{group}={value}", value or "none"),
            )
            for group in schema.groups
            if group in prediction.concepts
            for value in to_value_tuple(prediction.concepts[group]) or ("",)
        ),
    )


def derive_uuid(*parts: object) -> uuid.UUID:
    return uuid.uuid5(_NAMESPACE, json.dumps(parts))


def derive_dicom_uid(*parts: object) -> str:
    """Return a UID under DICOM's root for UUIDs (2.25), which needs no registration."""
    return f"2.25.{derive_uuid(*parts).int}"
