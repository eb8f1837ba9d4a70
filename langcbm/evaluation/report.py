"""The stored evaluation results, and their metric keys in `dvc metrics` and MLflow.

`EvaluationReport` holds the exported model's metrics. `AdapterSelection` records which adapter was
selected, and the validation metrics that decided it.
"""

import re
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Literal, Self

from pydantic import Field

from langcbm.hashing import hash_text
from langcbm.scoring.metrics import Estimate, Metrics
from langcbm.serialization import StrictModel
from langcbm.vlm.outputs import ReadoutName

_HEADLINE_METRICS = ("concept_macro_f1", "label_accuracy", "balanced_accuracy")
_MAX_COMPONENT_LENGTH = 150  # MLflow allows 250 characters for the whole key
TrainingMethod = Literal["sft", "grpo"]


class EvaluationReport(StrictModel):
    """`figures.json`: the metrics of each readout on each split. `readout` is the selected one."""

    readout: ReadoutName
    validation: dict[ReadoutName, Metrics]
    test: dict[ReadoutName, Metrics]

    def to_metrics(self) -> dict[str, float]:
        """Return all metrics of the selected readout, and the headline metrics of the others."""
        metrics: dict[str, float] = {}
        for split, readouts in (("validation", self.validation), ("test", self.test)):
            for readout, readout_metrics in readouts.items():
                values = dict(_flatten_metrics(readout_metrics.upgrade()))
                if readout == self.readout:
                    metrics |= {f"{split}.{name}": value for name, value in values.items()}
                else:
                    metrics |= {
                        f"{readout}.{split}.{name}": value
                        for name, value in values.items()
                        if name.removesuffix(".count") in _HEADLINE_METRICS
                    }
        return {name: round(value, 4) for name, value in metrics.items()}


class AdapterScore(StrictModel):
    concept_macro_f1: Estimate | None
    label_accuracy: Estimate


class AdapterCandidate(StrictModel):
    """One adapter's score with each readout. `readout` is the one it would be exported with."""

    readout: ReadoutName
    scores: dict[ReadoutName, AdapterScore]

    @property
    def selection_score(self) -> float:
        return fmean(metric.value for _, metric in self.scores[self.readout] if metric)


class AdapterSelection(StrictModel):
    """`outputs/choice/choice.json`. `candidates` is empty if only one adapter was trained."""

    version: Literal[1, 2] = 2
    shipped: TrainingMethod
    images: int = 0
    candidates: dict[TrainingMethod, AdapterCandidate] = Field(default_factory=dict)

    @classmethod
    def from_candidates(cls, sft: AdapterCandidate, grpo: AdapterCandidate, images: int) -> Self:
        shipped: TrainingMethod = "grpo" if grpo.selection_score > sft.selection_score else "sft"
        return cls(shipped=shipped, images=images, candidates={"sft": sft, "grpo": grpo})

    def to_metrics(self) -> dict[str, float]:
        """Return the scores by their keys in `dvc metrics` and MLflow."""
        metrics = {"adapter.grpo_ships": float(self.shipped == "grpo")}
        for method, candidate in self.candidates.items():
            for readout, score in candidate.scores.items():
                for name, metric in score:
                    if metric:
                        metrics |= metric.to_metrics(f"adapter.{method}.{readout}.{name}")
        return {name: round(value, 4) for name, value in metrics.items()}

    def format_summary(self) -> str:
        if not self.candidates:
            return f"The {self.shipped.upper()} adapter ships; no other was trained."
        sft, grpo = self.candidates["sft"].selection_score, self.candidates["grpo"].selection_score
        outcome = "better" if grpo > sft else "worse" if grpo < sft else "no better"
        has_macro_f1 = any(s.concept_macro_f1 for s in self.candidates["sft"].scores.values())
        metric_name = (
            "The mean of concept macro-F1 and label accuracy" if has_macro_f1 else "Label accuracy"
        )
        return (
            f"The {self.shipped.upper()} adapter ships: GRPO did {outcome} on {self.images} "
            f"validation image{'s' * (self.images != 1)}. {metric_name} is {sft:.2%} "
            f"after SFT, and {grpo:.2%} after GRPO."
        )


def escape_metric_key(name: str) -> str:
    """Escape `name` for use as one dot-separated component of an MLflow or DVC key.

    A valid name is returned unchanged. Otherwise invalid characters, including dots, become `_`,
    the name is truncated, and a hash suffix keeps names such as `A+` and `A*` distinct.
    """
    escaped = re.sub(r"[^\w\- ]", "_", name)[:_MAX_COMPONENT_LENGTH]
    return name if escaped == name else f"{escaped}-{hash_text(name)[:6]}"


def _flatten_metrics(metrics: Metrics) -> Iterator[tuple[str, float]]:
    fields = dict(metrics)
    fields |= _prefix_keys("f1", metrics.f1_by_group)
    fields |= _prefix_keys("sensitivity", metrics.sensitivity_by_class)
    for name, metric in fields.items():
        if isinstance(metric, Estimate):
            yield from metric.to_metrics(name).items()
        elif isinstance(metric, int | float):
            yield name, metric


def _prefix_keys(prefix: str, estimates: Mapping[str, Estimate]) -> dict[str, Estimate]:
    return {f"{prefix}.{escape_metric_key(name)}": estimate for name, estimate in estimates.items()}
