"""The `studies` settings, and what they select: training variants and image samples."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, Field

from langcbm.bottleneck.intervention_policies import InterventionPolicy
from langcbm.data.examples import SPLITS, Example, filter_by_split
from langcbm.errors import format_list
from langcbm.hashing import hash_text
from langcbm.research.baselines.settings import BASELINE_NAMES
from langcbm.research.studies.results import HeldOutSplit
from langcbm.serialization import StrictModel

StudyReadout = Literal["one-pass", "generate"]
ItemT = TypeVar("ItemT")


@dataclass(frozen=True)
class TrainingVariant:
    """A way to train and read out LangCBM."""

    title: str
    has_sft: bool = True
    has_grpo: bool = False
    order: Literal["random", "fixed"] | None = None
    """If set, SFT uses the paper's `sentences` layout, whatever the project's `sft.layout`."""
    readout: StudyReadout | None = None
    """None selects the readout that matches the last training stage."""

    def resolve_readout(self, layout: str) -> StudyReadout:
        """Return the variant's readout, given the project's `sft.layout`."""
        is_generative = self.has_grpo or self.order or layout == "sentences"
        return self.readout or ("generate" if is_generative else "one-pass")


_BASE_VARIANTS = {
    "sft": TrainingVariant("SFT"),
    "rl": TrainingVariant("RL", has_sft=False, has_grpo=True),
    "sft-then-rl": TrainingVariant("SFT then RL", has_grpo=True),
    "random-order": TrainingVariant("sentences in random order", order="random"),
    "fixed-order": TrainingVariant("sentences in fixed order", order="fixed"),
}
_READOUTS: tuple[StudyReadout, ...] = ("one-pass", "generate")
VARIANTS = _BASE_VARIANTS | {
    f"{name}/{readout}": replace(variant, readout=readout)
    for name, variant in _BASE_VARIANTS.items()
    for readout in _READOUTS
}
ZERO_SHOT_VLM = "zero-shot-vlm"
ZERO_SHOT_CLIP = "zero-shot-clip"
_STUDY_MODEL_NAMES = (*BASELINE_NAMES, ZERO_SHOT_VLM, ZERO_SHOT_CLIP, *VARIANTS)
MODELS_WITHOUT_CONCEPTS = ("black-box", ZERO_SHOT_CLIP)


class SampleLimits(StrictModel):
    """The maximum image count of each split. None means no limit."""

    train: int | None = Field(ge=2)
    """Limits the images described to fit the classifier. The VLM trains on the whole split."""
    validation: int | None = Field(ge=1)
    test: int | None = Field(ge=0)


@dataclass(frozen=True)
class StudySample:
    """The images that a study describes and scores."""

    train: list[Example]
    validation: list[Example]
    test: list[Example]

    @classmethod
    def from_examples(cls, examples: Sequence[Example], *limits: SampleLimits) -> Self:
        """Sample within all of `limits`. A smaller sample is a prefix of a larger one."""
        splits = {split: _interleave_classes(filter_by_split(examples, split)) for split in SPLITS}
        for limit in limits:
            splits = {
                split: split_examples[: getattr(limit, split)]
                for split, split_examples in splits.items()
            }
        return cls(*splits.values())

    @property
    def reported_split(self) -> HeldOutSplit:
        """The split whose metrics are reported."""
        return "test" if self.test else "validation"

    @property
    def reported_examples(self) -> list[Example]:
        return self.test or self.validation


def _interleave_classes(examples: Sequence[Example]) -> list[Example]:
    """Order `examples` so that every prefix is stratified, starting with one of each class."""
    by_class = defaultdict(list)
    for example in sorted(examples, key=lambda e: hash_text("sample", e.pixel_hash or e.id)):
        by_class[example.label].append(example)
    ranked = [
        (rank / len(class_examples), e)
        for class_examples in by_class.values()
        for rank, e in enumerate(class_examples)
    ]
    return [example for _, example in sorted(ranked, key=lambda pair: pair[0])]


def _check_distinct(items: tuple[ItemT, ...]) -> tuple[ItemT, ...]:
    if len(set(items)) < len(items):
        raise ValueError(f"something is listed twice in [{format_list(items)}]")
    return items


def _require_one_of(names: tuple[str, ...]) -> AfterValidator:
    def check_name(name: str) -> str:
        if name not in names:
            raise ValueError(f"must be one of {format_list(names, len(names))}")
        return name

    return AfterValidator(check_name)


DistinctTuple = Annotated[tuple[ItemT, ...], Field(min_length=1), AfterValidator(_check_distinct)]
Seed = Annotated[int, Field(ge=0)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
StudyModelName = Annotated[str, _require_one_of(_STUDY_MODEL_NAMES)]
ConceptModelName = Annotated[
    str, _require_one_of((*(n for n in BASELINE_NAMES if n != "black-box"), *VARIANTS))
]
VariantName = Annotated[str, _require_one_of(tuple(VARIANTS))]


class StudySettings(StrictModel):
    """The `studies` section of pipelines/studies/params.yaml."""

    seeds: DistinctTuple[Seed]
    variant_seeds: DistinctTuple[Seed]
    images: SampleLimits
    generate_images: SampleLimits
    models: DistinctTuple[StudyModelName]
    variants: DistinctTuple[StudyModelName]
    modes: DistinctTuple[VariantName]
    warm_up_epochs: float | None = Field(gt=0)
    prompts: tuple[Annotated[str, Field(min_length=1)], ...]
    corrupted_models: DistinctTuple[ConceptModelName]
    corruption: DistinctTuple[UnitInterval]
    policies: DistinctTuple[InterventionPolicy]
    expert_accuracies: DistinctTuple[UnitInterval]
    reread_images: int = Field(gt=0)
