"""A model's output for one image or description, with its status and reason code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["scored", "review", "failed"]
ReasonCode = Literal[
    "",
    "foreign",
    "unusual",
    "low_confidence",
    "likely_wrong",
    "no_safe_threshold",
    "no_probabilities",
    "empty_description",
    "truncated_description",
    "contradictory_description",
    "incomplete_description",
    "unreadable",
    "out_of_memory",
    "vlm_rejected",
]

# Version 1 of the results and of the job journal stored only `reason`, with these prefixes.
_VERSION_1_REASONS: dict[str, ReasonCode] = {
    "the image is unlike the training images": "foreign",
    "the image is unusual": "unusual",
    "the confidence is below": "low_confidence",
    "at no confidence": "no_safe_threshold",
    "the vlm gave no probabilities": "no_probabilities",
    "the description is empty": "empty_description",
    "the description was cut off": "truncated_description",
    "the description contradicts itself": "contradictory_description",
    "the description is silent": "incomplete_description",
}


@dataclass(frozen=True, slots=True)
class Prediction:
    """The concepts, label and status of one image or description.

    Attributes:
        status: `scored`, `review` (needs human review) or `failed` (the input is unreadable).
        reason: Why the status is not `scored`.
        label: The class, or None when it is withheld. Under `review` it is only a suggestion.
        confidence: The calibrated probability that the label is correct.
        description: The sentences from which the label is computed.
        concepts: The value of each group that the description states; a tuple for an any-of group.
        probabilities: Each value's probability, for each group that the VLM returned logits for.
        unplaced: The sentences of the description that match no known concept.
        evidence: The top contributions to the label: the log odds that each stated concept adds,
            keyed by `group=value`.
        foreign: Whether the label is withheld because the image is out of distribution (OOD).
        sha256: The hash of the image file.
        reason_code: The cause in `reason` as a stable identifier. Empty if the status is `scored`.
    """

    status: Status
    reason: str = ""
    label: str | None = None
    confidence: float | None = None
    description: str = ""
    concepts: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    probabilities: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    unplaced: tuple[str, ...] = ()
    evidence: Mapping[str, float] = field(default_factory=dict)
    foreign: bool = False
    sha256: str | None = None
    reason_code: ReasonCode = ""

    def __post_init__(self) -> None:
        if self.status != "scored" and not self.reason_code:
            object.__setattr__(self, "reason_code", infer_reason_code(self.status, self.reason))


def infer_reason_code(status: Status, reason: str) -> ReasonCode:
    """Return the code of a prediction that was stored without one, or "" for an unknown text."""
    if status == "failed":
        return "unreadable"
    text = " ".join(reason.casefold().split())
    return next(
        (code for prefix, code in _VERSION_1_REASONS.items() if text.startswith(prefix)), ""
    )
