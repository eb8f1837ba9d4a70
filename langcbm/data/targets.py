"""Training targets: the text that SFT trains on for each example and epoch.

`verbalize_examples` decides the order of the examples and of each target's sentences. Training
uses the targets unchanged.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ConfigDict, Field

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example, filter_by_split
from langcbm.serialization import StrictModel

_ONE_PASS_SCHEMA_ORDER_FRACTION = 0.75

_Draw = tuple[Example, int]
"""An example, and the epoch in which it is sampled."""


class TargetSettings(StrictModel):
    """The `targets` section of params.yaml: the length of training and the sentence order."""

    order: Literal["random", "fixed"] = "random"
    epochs: float = Field(gt=0)
    max_images: int | None = Field(default=None, gt=0)
    seed: int = 0


class SftTargetSettings(StrictModel):
    """The keys of the `sft` section that affect the targets. `SftSettings` validates the rest."""

    model_config = ConfigDict(extra="ignore")

    layout: Literal["one-pass", "sentences"]
    validation_images: int = Field(gt=0)
    seed: int

    @property
    def schema_order_fraction(self) -> float:
        """The probability that a target is in schema order instead of shuffled.

        Learning not to repeat a group under arbitrary orders takes hundreds of descriptions, or
        thousands for a large schema, and the one-pass layout trains on few. So most of its targets
        are in schema order, which generation then follows. The shuffled remainder still trains
        the model to continue from any prefix.
        """
        return _ONE_PASS_SCHEMA_ORDER_FRACTION if self.layout == "one-pass" else 0.0


@dataclass(frozen=True, slots=True)
class Target:
    """The text that the example `id` is trained or validated on in one epoch."""

    id: str
    epoch: int
    text: str


def verbalize_examples(
    examples: Sequence[Example],
    schema: Schema,
    settings: TargetSettings,
    sft: SftTargetSettings | None = None,
) -> list[Target]:
    """Return the training targets in training order, then one target for each other example.

    An example with no annotated group gets no target. A confirmed example with an annotated group
    always gets one, even beyond `settings.epochs` and `settings.max_images`.

    Args:
        sft: The settings of the SFT run that will train on the targets. With them,
            `sft.schema_order_fraction` of the targets are in schema order. They change only
            `Target.text`, so GRPO and the baselines pass none.
    """
    annotated = [example for example in examples if example.annotation]
    draws = _sample_training_draws(filter_by_split(annotated, "train"), settings)
    draws += [(example, 0) for example in annotated if example.split != "train"]
    targets = [_build_target(example, epoch, schema, settings) for example, epoch in draws]
    if sft is None or not sft.schema_order_fraction:
        return targets
    return _apply_schema_order(targets, {example.id: example for example in annotated}, schema, sft)


def split_targets(
    examples: Mapping[str, Example], targets: Sequence[Target], sft: SftTargetSettings
) -> tuple[list[Target], list[Target]]:
    """Return the training targets in order, and the sample used for the validation loss."""
    train = [target for target in targets if examples[target.id].split == "train"]
    validation = [target for target in targets if examples[target.id].split == "validation"]
    sample_size = min(sft.validation_images, len(validation))
    return train, random.Random(sft.seed).sample(validation, sample_size)


def write_targets(targets: Sequence[Target], path: Path) -> None:
    columns = pa.schema({"id": pa.string(), "epoch": pa.int32(), "text": pa.string()})
    pq.write_table(pa.Table.from_pylist([asdict(target) for target in targets], columns), path)


def read_targets(path: Path) -> list[Target]:
    return [Target(**row) for row in pq.read_table(path).to_pylist()]


def _sample_training_draws(train: Sequence[Example], settings: TargetSettings) -> list[_Draw]:
    draw_count = int(min(math.ceil(settings.epochs * len(train)), settings.max_images or math.inf))
    rng = random.Random(settings.seed)
    draws = [
        (example, epoch)
        for epoch in range(math.ceil(draw_count / max(len(train), 1)))
        for example in rng.sample(train, len(train))
    ][:draw_count]
    confirmed = [example for example in train if example.confirmed]
    return _prioritize_confirmed(draws, confirmed, rng) if confirmed else draws


def _prioritize_confirmed(
    draws: Sequence[_Draw], confirmed: Sequence[Example], rng: random.Random
) -> list[_Draw]:
    """Put each of `confirmed` in the first quarter, since early stopping may discard the rest.

    If they would fill over half of that quarter, the range is extended so that batches stay mixed.
    """
    others = [(example, epoch) for example, epoch in draws if epoch or not example.confirmed]
    quarter = (len(others) + len(confirmed)) // 4
    first_epoch_count = sum(epoch == 0 for _, epoch in others)
    mixed_count = min(max(quarter - len(confirmed), len(confirmed)), first_epoch_count)
    prefix = [*others[:mixed_count], *((example, 0) for example in confirmed)]
    return rng.sample(prefix, len(prefix)) + others[mixed_count:]


def _build_target(example: Example, epoch: int, schema: Schema, settings: TargetSettings) -> Target:
    sentences = [concept.sentence for concept in schema.get_stated_concepts(example.annotation)]
    if settings.order == "random":
        random.Random(f"{settings.seed} {epoch} {example.id}").shuffle(sentences)
    return Target(example.id, epoch, schema.join_statements(sentences))


def _apply_schema_order(
    targets: Sequence[Target],
    examples: Mapping[str, Example],
    schema: Schema,
    sft: SftTargetSettings,
) -> list[Target]:
    """Rewrite each target in schema order with probability `sft.schema_order_fraction`.

    The targets that SFT reads draw first and the test split draws last, so that the test split
    cannot affect any other target.
    """
    train, validation = split_targets(examples, targets, sft)
    test_last = sorted(targets, key=lambda target: examples[target.id].split == "test")
    rng = random.Random(sft.seed)
    selected = {
        target
        for target in dict.fromkeys([*train, *validation, *test_last])
        if rng.random() < sft.schema_order_fraction
    }
    return [
        replace(target, text=schema.format_description(examples[target.id].annotation))
        if target in selected
        else target
        for target in targets
    ]
