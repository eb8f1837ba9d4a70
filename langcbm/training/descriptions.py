"""Runs a readout over examples, and stores its outputs so that later stages need no VLM."""

import json
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field, model_validator
from tqdm import tqdm

from langcbm.data.examples import Example
from langcbm.errors import LangCBMError
from langcbm.images.preprocessing import ImageSettings
from langcbm.serialization import StrictModel
from langcbm.vlm.batching import describe_in_batches
from langcbm.vlm.outputs import Readout, ReadoutName, VlmOutput

_MIN_SAMPLED_PER_CLASS = 20


class DescribeSettings(StrictModel):
    """The `describe` section of params.yaml."""

    readouts: tuple[ReadoutName, ...] = Field(min_length=1)
    train_images: int | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _check_int8_has_reference(self) -> Self:
        if "one-pass-int8" in self.readouts and "one-pass" not in self.readouts:
            raise ValueError("one-pass-int8 is checked against one-pass, so list that too")
        return self


def describe_examples(
    readout: Readout,
    examples: Sequence[Example],
    image_settings: ImageSettings,
    progress_label: str,
) -> dict[str, VlmOutput]:
    """Return the outputs by example id. Raises LangCBMError for an unreadable image."""
    batches = describe_in_batches(readout, (example.image for example in examples), image_settings)
    results = (result for batch in batches for result in batch)
    outputs = {}
    for example, result in zip(
        tqdm(examples, progress_label, unit="image", mininterval=2), results, strict=True
    ):
        if result.vlm_output is None:
            raise LangCBMError(f"{example.id}: {example.image}: {result.reason}")
        outputs[example.id] = result.vlm_output
    return outputs


def write_vlm_outputs(outputs: Mapping[str, VlmOutput], path: Path) -> None:
    rows = [
        {"id": key, **asdict(output), "logits": json.dumps(output.logits)}
        for key, output in outputs.items()
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)


def read_vlm_outputs(path: Path) -> dict[str, VlmOutput]:
    return {
        row["id"]: VlmOutput(
            row["description"],
            row["finished"],
            json.loads(row["logits"]),
            row["embedding"] and np.array(row["embedding"], np.float32),
            row["appearance"] and np.array(row["appearance"], np.float32),
        )
        for row in pq.read_table(path).to_pylist()
    }


def read_held_out_outputs(
    directory: Path, readouts: Iterable[ReadoutName]
) -> dict[ReadoutName, dict[str, VlmOutput]]:
    """Return outputs by readout and example id, omitting readouts that the hardware cannot run."""
    paths = {name: directory / f"{name}.parquet" for name in readouts}
    return {name: read_vlm_outputs(path) for name, path in paths.items() if path.exists()}


def sample_stratified(examples: Sequence[Example], limit: int | None) -> list[Example]:
    """Sample about `limit` examples in class proportions, but at least 20 (or all) of each class.

    Every confirmed example is included in addition.
    """
    if limit is None or limit >= len(examples):
        return list(examples)
    by_class: dict[str, list[Example]] = {}
    for example in random.Random(0).sample(examples, len(examples)):
        by_class.setdefault(example.label, []).append(example)
    fraction = limit / len(examples)
    return [
        example
        for class_examples in by_class.values()
        for index, example in enumerate(class_examples)
        if example.confirmed
        or index < max(_MIN_SAMPLED_PER_CLASS, round(fraction * len(class_examples)))
    ]
