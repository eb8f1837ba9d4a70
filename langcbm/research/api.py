"""The public Python API for research: the judge, baselines and intervention curves.

These names are stable across releases. The modules that implement them are not.
"""

from collections.abc import Iterable, Sequence

from langcbm.bottleneck.intervention_policies import InterventionPolicy
from langcbm.bottleneck.interventions import IntervenablePredictions
from langcbm.bottleneck.judge.judge import Judge, open_judge
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.concepts.schema import Annotation, Schema, encode_concept_labels
from langcbm.evaluation.intervention_curves import (
    InterventionAccuracyCurve,
    compute_intervention_curve,
)
from langcbm.images.source import ImageSource
from langcbm.research.baselines.baseline import Baseline
from langcbm.research.baselines.settings import BaselineSettings
from langcbm.research.baselines.train import train_baselines
from langcbm.scoring.model import Model

__all__ = [
    "Baseline",
    "BaselineSettings",
    "evaluate_interventions",
    "load_judge",
    "train_baselines",
]


def load_judge(schema: Schema) -> Judge:
    """Return the judge of the `judge` section of params.yaml in the working directory."""
    return open_judge(JudgeSettings.from_params("judge"), schema)


def evaluate_interventions(
    model: Model,
    images: Iterable[ImageSource],
    annotations: Sequence[Annotation],
    labels: Sequence[str],
    policy: InterventionPolicy = "random",
    expert_accuracy: float = 1.0,
) -> InterventionAccuracyCurve:
    """Predict `images`, and compute the label accuracy as groups are set to `annotations`."""
    bottleneck = model.bundle.bottleneck(model.readout_name)
    predictions = IntervenablePredictions(bottleneck, model.predict(images))
    concept_labels = encode_concept_labels(annotations, model.schema)
    return compute_intervention_curve(
        model.schema, predictions, concept_labels, labels, policy, expert_accuracy
    )
