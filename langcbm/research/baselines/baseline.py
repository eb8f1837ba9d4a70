"""A trained baseline: its predictions, and the file that reproduces them without its encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from langcbm.concepts.schema import (
    ConceptMatrix,
    ConceptValue,
    Schema,
    get_concept_columns,
    get_group_slices,
)
from langcbm.data.examples import Example
from langcbm.errors import LangCBMError, format_list
from langcbm.prediction import Prediction
from langcbm.research.baselines.models.base import BaselineModel, BaselineOutput, BaselineTask
from langcbm.research.baselines.models.black_box import BlackBox
from langcbm.research.baselines.models.cbm import Cbm
from langcbm.research.baselines.models.cem import Cem
from langcbm.research.baselines.models.hard_ar import HardAr
from langcbm.research.baselines.models.prob_cbm import ProbCbm
from langcbm.research.baselines.outputs import BaselinePredictions, suggest_label
from langcbm.research.baselines.settings import BaselineName, BaselineSettings
from langcbm.serialization import StrictModel
from langcbm.training.sft.batches import build_concept_label_tensor
from langcbm.training.sft.concept_loss import ConceptLoss

BASELINE_FACTORIES: dict[BaselineName, Callable[[BaselineTask], BaselineModel]] = {
    "black-box": BlackBox,
    "cbm-independent": partial(Cbm, scheme="independent"),
    "cbm-independent-hard": partial(Cbm, scheme="independent", hard=True),
    "cbm-sequential": partial(Cbm, scheme="sequential"),
    "cbm-sequential-hard": partial(Cbm, scheme="sequential", hard=True),
    "cbm-joint": partial(Cbm, scheme="joint"),
    "cbm-joint-hard": partial(Cbm, scheme="joint", hard=True),
    "cem": Cem,
    "prob-cbm": ProbCbm,
    "hard-ar": HardAr,
}

_CLASSIFY_BATCH_SIZE = 64  # sampling models hold every sample of each row in memory


class _Header(StrictModel):
    version: Literal["1"] = "1"
    name: BaselineName
    settings: BaselineSettings
    classes: list[str]
    columns: list[str]
    ids: list[str]


@dataclass(frozen=True)
class Baseline:
    name: BaselineName
    model: BaselineModel
    extract_features: Callable[[Sequence[Example]], Tensor]

    def answer(self, examples: Sequence[Example]) -> BaselinePredictions:
        if not examples:
            raise LangCBMError(f"There are no images for {self.name} to predict.")
        task, features = self.model.task, self.extract_features(examples)
        with torch.no_grad():
            output = self.model.infer(features)
        all_nan = np.full((len(examples), task.value_count), np.nan, np.float32)
        concept_probabilities = (
            all_nan
            if output.concept_probabilities is None
            else output.concept_probabilities.numpy()
        )
        intervenable = _IntervenableBaseline(task.classes, concept_probabilities, output)
        class_probabilities = intervenable.predict_class_probabilities(
            np.arange(len(examples)), all_nan
        )
        predictions = [
            _build_prediction(task, *row)
            for row in zip(class_probabilities, concept_probabilities, strict=True)
        ]
        if output.bottleneck is None:
            return BaselinePredictions(predictions)
        return BaselinePredictions(predictions, intervenable, output.bottleneck.numpy())

    def save(self, path: Path, examples: Sequence[Example]) -> None:
        """Store the heads and the features of `examples`, which suffice to predict them."""
        task = self.model.task
        header = _Header(
            name=self.name,
            settings=task.settings,
            classes=list(task.classes),
            columns=get_concept_columns(task.schema),
            ids=[example.id for example in examples],
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors = self.model.state_dict() | {"features": self.extract_features(examples)}
        save_file(tensors, path, {"header": header.model_dump_json()})

    @classmethod
    def open(cls, path: Path, schema: Schema) -> Self:
        """Raises LangCBMError if `path` is corrupt, or was saved for another schema."""
        try:
            with safe_open(path, "pt") as reader:
                header = _Header.model_validate_json((reader.metadata() or {}).get("header", ""))
            tensors = load_file(path)
        except (OSError, SafetensorError, ValueError) as error:
            raise LangCBMError(f"Cannot read the baseline in {path}: {error}") from error
        if header.columns != get_concept_columns(schema):
            raise LangCBMError(f"The baseline in {path} was trained on other concepts.")
        features = tensors.pop("features")
        row_indices = {key: row for row, key in enumerate(header.ids)}

        def look_up_features(examples: Sequence[Example]) -> Tensor:
            if unknown := [example.id for example in examples if example.id not in row_indices]:
                raise LangCBMError(f"{path} holds no features of {format_list(unknown)}.")
            return features[[row_indices[example.id] for example in examples]]

        concept_loss = ConceptLoss(schema, build_concept_label_tensor([], schema), balance=0)
        task = BaselineTask(
            schema, header.classes, features.shape[1], concept_loss, header.settings
        )
        model = BASELINE_FACTORIES[header.name](task)
        model.load_state_dict(tensors)
        return cls(header.name, model.eval(), look_up_features)


@dataclass(frozen=True)
class _IntervenableBaseline:
    classes: Sequence[str]
    concept_probabilities: ConceptMatrix
    output: BaselineOutput

    @torch.no_grad()
    def predict_class_probabilities(
        self, rows: NDArray[np.intp], corrections: ConceptMatrix
    ) -> ConceptMatrix:
        probabilities = np.empty((len(rows), len(self.classes)), np.float32)
        for start in range(0, len(rows), _CLASSIFY_BATCH_SIZE):
            batch = slice(start, start + _CLASSIFY_BATCH_SIZE)
            indices = torch.tensor(rows[batch])
            interventions = torch.tensor(corrections[batch]).float()
            probabilities[batch] = self.output.classify(indices, interventions).numpy()
        return probabilities


def _build_prediction(
    task: BaselineTask, class_probabilities: ConceptMatrix, concept_probabilities: ConceptMatrix
) -> Prediction:
    """A baseline never withholds its label. NaN in `concept_probabilities` means no concepts."""
    concepts: dict[str, ConceptValue] = {}
    probabilities = {}
    for name, span in get_group_slices(task.schema).items():
        if np.isnan(concept_probabilities[span.start]):
            continue
        group = task.schema.groups[name]
        probabilities[name] = dict(
            zip(group.values, concept_probabilities[span].tolist(), strict=True)
        )
        concepts[name] = group.select_value(probabilities[name], threshold=0.5)
    suggestion = suggest_label(
        task.classes[int(class_probabilities.argmax())], float(class_probabilities.max())
    )
    return replace(suggestion, concepts=concepts, probabilities=probabilities)
