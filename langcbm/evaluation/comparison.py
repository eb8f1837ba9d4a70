"""Paired comparison of a candidate with the champion on the same validation images.

Pairing removes the sampling variance that both models have in common. Each version stores a
`ValidationSnapshot`, so that later versions can be compared with it image by image.
"""

from collections.abc import Sequence
from typing import Literal, Self

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example, filter_by_split
from langcbm.evaluation.metrics import compute_metrics, resample_metrics
from langcbm.prediction import Prediction, Status
from langcbm.scoring.metrics import Estimate, Metrics
from langcbm.serialization import StrictModel

VALIDATION_SNAPSHOT_FILENAME = "cases.json"
COMPARISON_FILENAME = "comparison.json"


class PairedComparison(StrictModel):
    """The paired metrics. In the stored keys, `ours` is the candidate and `theirs` the champion."""

    ours: Metrics
    theirs: Metrics
    differences: dict[str, Estimate]
    """Candidate minus champion, by field name in `Metrics`. Absent if either is undefined."""
    only_ours_right: int
    only_theirs_right: int


class ChampionComparison(StrictModel):
    """`comparison.json`: a version compared with the champion at its registration."""

    format_version: Literal[1, 2] = 2
    champion: int
    left_out: int | None
    """The count of validation images excluded because the champion trained on them, if known."""
    paired: PairedComparison


class StoredPrediction(StrictModel):
    """A prediction without its probabilities, which depend on one version's schema."""

    status: Status
    label: str | None
    concepts: dict[str, str | tuple[str, ...]]

    @classmethod
    def from_prediction(cls, prediction: Prediction) -> Self:
        concepts = dict(prediction.concepts)
        return cls(status=prediction.status, label=prediction.label, concepts=concepts)

    def to_prediction(self) -> Prediction:
        return Prediction(self.status, label=self.label, concepts=self.concepts)


class ValidationSnapshot(StrictModel):
    """`cases.json`. Images are keyed by pixel hash. No patient id is stored, not even hashed."""

    format_version: Literal[1] = 1
    trained_on: tuple[str, ...]
    answers: dict[str, StoredPrediction]
    """The prediction for each validation image."""

    @classmethod
    def from_predictions(
        cls, examples: Sequence[Example], validation: Sequence[Prediction]
    ) -> Self:
        pairs = zip(filter_by_split(examples, "validation"), validation, strict=True)
        return cls(
            trained_on=tuple(
                sorted({get_pixel_hash_prefix(e) for e in filter_by_split(examples, "train")})
            ),
            answers={
                get_pixel_hash_prefix(example): StoredPrediction.from_prediction(prediction)
                for example, prediction in pairs
            },
        )

    def filter_unseen_examples(self, examples: Sequence[Example]) -> list[Example]:
        """Return the validation examples whose image and patient were both absent from training.

        A patient counts as trained on if any of their images in `examples` was, whatever its
        current split.
        """
        train_hashes = set(self.trained_on)
        train_patients = {
            e.patient for e in examples if get_pixel_hash_prefix(e) in train_hashes
        } - {None}
        validation = filter_by_split(examples, "validation")
        return [
            e
            for e in validation
            if get_pixel_hash_prefix(e) not in train_hashes and e.patient not in train_patients
        ]


def compare_predictions(
    schema: Schema,
    examples: Sequence[Example],
    candidate: Sequence[Prediction],
    champion: Sequence[Prediction],
) -> PairedComparison:
    candidate_statistics = resample_metrics(schema, examples, candidate).overall
    champion_statistics = resample_metrics(schema, examples, champion).overall
    correctness = [
        (a.label == example.label, b.label == example.label)
        for example, a, b in zip(examples, candidate, champion, strict=True)
    ]
    differences = {
        name: statistic.estimate_difference(champion_statistics[name])
        for name, statistic in candidate_statistics.items()
    }
    return PairedComparison(
        ours=compute_metrics(schema, examples, candidate),
        theirs=compute_metrics(schema, examples, champion),
        differences={name: estimate for name, estimate in differences.items() if estimate},
        only_ours_right=correctness.count((True, False)),
        only_theirs_right=correctness.count((False, True)),
    )


def get_pixel_hash_prefix(example: Example) -> str:
    return str(example.pixel_hash)[:20]
