"""The concept bottleneck, which predicts a label from the description and from nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from langcbm.bottleneck.calibration import Calibration
from langcbm.bottleneck.classifier import Classifier, ConceptFeatures, encode_concept_features
from langcbm.bottleneck.extractor import Extractor
from langcbm.concepts.claims import Extraction
from langcbm.concepts.schema import Annotation, Schema
from langcbm.errors import format_list
from langcbm.prediction import Prediction, ReasonCode
from langcbm.vlm.outputs import VlmOutput

_ConceptProbabilities = Mapping[str, Mapping[str, float]]

_TOP_CONTRIBUTION_COUNT = 3


@dataclass(frozen=True)
class Bottleneck:
    """Runs the extractor, then the classifier, and calibrates the confidence."""

    schema: Schema
    extractor: Extractor
    classifier: Classifier
    calibration: Calibration

    def predict_labels(self, outputs: Sequence[VlmOutput]) -> list[Prediction]:
        return self.predict_with_probabilities(
            outputs, [self._calibrate_probabilities(output) for output in outputs]
        )

    def predict_with_probabilities(
        self, outputs: Sequence[VlmOutput], probabilities: Sequence[_ConceptProbabilities]
    ) -> list[Prediction]:
        """Like `predict_labels`, with `probabilities` that are already calibrated."""
        extractions = self.extractor.extract([output.description for output in outputs])
        features = encode_concept_features(
            [extraction.concepts for extraction in extractions], self.classifier.feature_names
        )
        label_indices = self.classifier.predict_probabilities(features).argmax(axis=1)
        confidences = self._compute_confidences(label_indices, features, probabilities).tolist()
        top_contributions = self._find_top_contributions(label_indices, features)
        predictions = []
        for row, (output, extraction) in enumerate(zip(outputs, extractions, strict=True)):
            reason_code, reason = _check_description(output, extraction)
            predictions.append(
                Prediction(
                    status="review" if reason else "scored",
                    reason=reason,
                    reason_code=reason_code,
                    label=None if reason else self.classifier.classes[label_indices[row]],
                    confidence=None if reason else confidences[row],
                    description=output.description,
                    concepts=_get_complete_values(output, extraction),
                    probabilities=probabilities[row],
                    unplaced=extraction.unmatched,
                    evidence={} if reason else top_contributions[row],
                )
            )
        return predictions

    def _calibrate_probabilities(self, output: VlmOutput) -> _ConceptProbabilities:
        return {
            name: self.calibration.compute_value_probabilities(
                name, self.schema.groups[name], logits
            )
            for name, logits in output.logits.items()
        }

    def _find_top_contributions(
        self, label_indices: NDArray[np.intp], features: ConceptFeatures
    ) -> list[dict[str, float]]:
        weights = (features * self.classifier.weights[label_indices]).round(2)
        top_columns = np.argsort(-weights, kind="stable")[:, :_TOP_CONTRIBUTION_COUNT]
        names = self.classifier.feature_names
        return [
            {names[column]: weight for column, weight in zip(*row, strict=True) if weight > 0}
            for row in zip(
                top_columns.tolist(),
                np.take_along_axis(weights, top_columns, 1).tolist(),
                strict=True,
            )
        ]

    def _compute_confidences(
        self,
        label_indices: NDArray[np.intp],
        features: ConceptFeatures,
        probabilities: Sequence[_ConceptProbabilities],
    ) -> NDArray[np.float64]:
        """Return each label's calibrated probability, with concept probabilities as features."""
        column_indices = {name: index for index, name in enumerate(self.classifier.feature_names)}
        soft_features = features.copy()
        for row, groups in zip(soft_features, probabilities, strict=True):
            for group, values in groups.items():
                for value, probability in values.items():
                    row[column_indices[f"{group}={value}"]] = probability
        label_probabilities = self.classifier.predict_probabilities(soft_features)[
            np.arange(len(label_indices)), label_indices
        ]
        return self.calibration.calibrate_confidence(label_probabilities.astype(float))


def _get_complete_values(output: VlmOutput, extraction: Extraction) -> Annotation:
    """Drop any-of groups from a truncated description, since their lists may be incomplete."""
    return {
        group: value
        for group, value in extraction.concepts.items()
        if output.finished or isinstance(value, str)
    }


def _check_description(output: VlmOutput, extraction: Extraction) -> tuple[ReasonCode, str]:
    """Return the reason code and text for withholding the label, both empty if there is none."""
    if not output.description.strip():
        return "empty_description", "the description is empty"
    if not output.finished:
        return "truncated_description", "the description was cut off"
    if extraction.contradicted:
        groups = format_list(extraction.contradicted)
        return "contradictory_description", f"the description contradicts itself on {groups}"
    if extraction.unanswered:
        groups = format_list(extraction.unanswered)
        return "incomplete_description", f"the description is silent on {groups}"
    return "", ""
