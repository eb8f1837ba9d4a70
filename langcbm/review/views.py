"""The response bodies that describe the model and one case. Field names are JSON keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from langcbm.bottleneck.classifier import Classifier, encode_concept_features
from langcbm.bottleneck.counterfactual import Counterfactual
from langcbm.bottleneck.intervention_policies import suggest_interventions
from langcbm.concepts.schema import Annotation, ConceptValue, Group
from langcbm.prediction import Prediction, Status
from langcbm.review.cases import ReviewCase, ReviewSession
from langcbm.review.corrections import CONCEPT_FIELD_PREFIX, CorrectionEntry, get_active_entries
from langcbm.scoring.results import compute_value_probability


@dataclass(frozen=True)
class ValueOptionView:
    """`value` is None for an any-of group's "none"."""

    value: str | None
    word: str
    sentence: str


@dataclass(frozen=True)
class GroupView:
    name: str
    several: bool
    choices: list[ValueOptionView]

    @classmethod
    def from_group(cls, name: str, group: Group) -> Self:
        words = {None: "none"} | {
            value: definition.word or value for value, definition in group.values.items()
        }
        choices = [
            ValueOptionView(concept.value, words[concept.value], concept.sentence)
            for concept in group.build_concepts(name)
        ]
        return cls(name, group.is_multi_label, choices)


@dataclass(frozen=True)
class SetupResponse:
    file: str
    model_version: str
    model_hash: str
    groups: list[GroupView]
    classes: list[str]
    crop: float | None
    can_reread: bool
    warnings: list[str]


@dataclass(frozen=True)
class FindingView:
    """One group: its current value (`answer`), the model's (`first`), and its reviewer (`by`)."""

    answer: ConceptValue | None
    first: ConceptValue | None
    probability: float | None
    probabilities: Mapping[str, float]
    by: str | None


@dataclass(frozen=True)
class ContributionView:
    group: str
    value: str
    log_odds: float


@dataclass(frozen=True)
class CaseView:
    """`label` is always the model's, and `diagnosis` always a reviewer's."""

    id: str
    model_version: str
    model_hash: str
    path: str
    ids: Mapping[str, str]
    status: Status
    reason: str
    foreign: bool
    withheld: bool
    description: str
    findings: Mapping[str, FindingView]
    label: str | None
    first_label: str | None
    confidence: float | None
    confidence_warning: str
    weights: list[ContributionView]
    head_start: float
    worth_checking: str | None
    change: Counterfactual | None
    diagnosis: str | None
    unassessable: bool
    finished_by: str | None
    patient: str | None
    history: tuple[CorrectionEntry, ...]
    standing: list[str]


@dataclass(frozen=True)
class RereadResponse:
    """The groups whose value changes when the VLM is conditioned on the reviewed concepts."""

    concepts: Annotation


def build_case_view(session: ReviewSession, case: ReviewCase) -> CaseView:
    original, revised, review_state = case.original, case.revised, case.review_state
    can_suggest = original.status != "failed" and not revised.foreign
    suggestions = (
        suggest_interventions(session.bottleneck, revised, tuple(case.reviewed_concepts))
        if can_suggest
        else None
    )
    concepts = {
        concept.name: (concept.group, concept.value or "")
        for concept in session.schema.get_stated_concepts(revised.concepts)
    }
    contributions = suggestions.contributions.items() if suggestions else ()
    has_alternatives = session.table.find_column_index("doubts") is not None
    # A correction can take a scored case below the threshold.
    explained_prediction = revised if original.status == "scored" else original
    return CaseView(
        id=session.get_case_id(case.row_index),
        model_version=session.model_version,
        model_hash=session.model.content_hash,
        path=case.key.path,
        ids=session.table.get_ids(case.row_index),
        status=original.status,
        reason=_format_reason(explained_prediction, session.thresholds.min_confidence),
        foreign=original.foreign,
        withheld=revised.foreign,
        description=revised.description,
        findings={
            group: _build_finding_view(case, group, has_alternatives)
            for group in session.schema.groups
        },
        label=revised.label,
        first_label=original.label,
        confidence=revised.confidence,
        confidence_warning=_build_confidence_warning(revised, session.classes),
        weights=[ContributionView(*concepts[name], weight) for name, weight in contributions],
        head_start=_compute_intercept(session.bottleneck.classifier, revised.label)
        if revised.label
        else 0,
        worth_checking=suggestions.checks[0].group if suggestions and suggestions.checks else None,
        change=suggestions.change if suggestions else None,
        diagnosis=review_state.diagnosis,
        unassessable=review_state.is_unassessable,
        finished_by=review_state.finished_by,
        patient=review_state.patient,
        history=case.history,
        standing=[entry.id for entry in get_active_entries(case.history)],
    )


def _format_reason(prediction: Prediction, min_confidence: float | None) -> str:
    """Explain to a clinician, without machine learning terms, why the case needs review."""
    if prediction.status == "failed":
        return f"This file could not be read: {prediction.reason}."
    if prediction.foreign:
        return "This picture is unlike any that the model learnt from."
    if prediction.status == "scored":
        return ""
    if prediction.label is None:
        return f"The model could not describe this picture: {prediction.reason}."
    if prediction.reason_code == "unusual":
        return "This picture is unusual. It may show something that the model was never taught."
    if prediction.confidence is None or min_confidence is None:
        return "This model cannot tell well enough when it is right, so a person decides."
    return f"The model was less than {min_confidence:.1%} sure, so a person decides."


def _build_confidence_warning(prediction: Prediction, classes: Sequence[str]) -> str:
    if prediction.confidence is None or prediction.confidence >= 0.5:
        return ""
    other_labels = [name for name in classes if name != prediction.label]
    if len(other_labels) == 1:
        return f"The probabilities lean the other way, to {other_labels[0]}."
    return "This suggestion is more likely wrong than right."


def _compute_intercept(classifier: Classifier, label: str) -> float:
    """Return the label's log odds with no concept stated, on the scale of the contributions."""
    (probabilities,) = classifier.predict_probabilities(
        encode_concept_features([{}], classifier.feature_names)
    )
    log_probabilities, label_index = (
        np.log(probabilities.astype(float).clip(1e-37)),
        classifier.classes.index(label),
    )
    return float(log_probabilities[label_index] - np.delete(log_probabilities, label_index).mean())


def _build_finding_view(case: ReviewCase, group: str, has_alternatives: bool) -> FindingView:
    """Without the column `doubts`, the other values' probabilities are imputed, so omit them."""
    original_value, probabilities = case.original.concepts.get(group), case.original.probabilities
    return FindingView(
        answer=case.revised.concepts.get(group),
        first=original_value,
        probability=compute_value_probability(case.original, group),
        probabilities={
            value: probability
            for value, probability in probabilities.get(group, {}).items()
            if has_alternatives or value == original_value
        },
        by=case.review_state.source_entries[CONCEPT_FIELD_PREFIX + group].who
        if group in case.reviewed_concepts
        else None,
    )
