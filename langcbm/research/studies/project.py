"""The project under study, with its settings and prepared data, and the trials run on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeVar

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example, filter_by_split, filter_labelled, read_examples
from langcbm.errors import LangCBMError
from langcbm.images.preprocessing import ImageSettings
from langcbm.pipeline import paths
from langcbm.pipeline.tracking.runs import read_model_name
from langcbm.research.baselines.outputs import BaselinePredictions
from langcbm.research.studies.cache import StudyCache
from langcbm.research.studies.results import RunCost, StudySetup
from langcbm.research.studies.settings import StudySample, StudySettings
from langcbm.serialization import STUDY_PARAMS_PATH, STUDY_SECTIONS, StrictModel, read_params
from langcbm.vlm.settings import VlmSettings

SettingsT = TypeVar("SettingsT", bound=StrictModel)


@dataclass(frozen=True)
class StudyProject:
    name: str
    params: Mapping[str, Any]
    schema: Schema
    examples: Sequence[Example]
    cache: StudyCache

    @classmethod
    def open(cls) -> Self:
        """Open the project in the working directory."""
        if not (paths.CHECKS / "passed").exists():
            raise LangCBMError("The data has not passed its checks. Run `dvc repro validate`.")
        params, schema = read_params(paths.PARAMS), Schema.load(paths.SCHEMA)
        examples = read_examples(paths.EXAMPLES, include_unlabelled=True)
        return cls(read_model_name(), params, schema, examples, StudyCache(paths.STUDY_CACHE))

    def parse_section(self, settings_type: type[SettingsT], name: str) -> SettingsT:
        path = STUDY_PARAMS_PATH if name in STUDY_SECTIONS else paths.PARAMS
        return settings_type.parse(self.params.get(name), f"{path}, section `{name}`")

    def parse_run_config(self, settings_type: type[SettingsT]) -> SettingsT:
        """Parse a config whose fields are whole sections of the settings."""
        return settings_type.parse(
            {name: self.params.get(name) for name in settings_type.model_fields}, paths.PARAMS
        )

    @cached_property
    def settings(self) -> StudySettings:
        return self.parse_section(StudySettings, "studies")

    @cached_property
    def vlm(self) -> VlmSettings:
        return self.parse_section(VlmSettings, "vlm")

    @cached_property
    def image_settings(self) -> ImageSettings:
        return self.parse_section(ImageSettings, "image")

    def select_sample(self, *, use_generate_limits: bool = False) -> StudySample:
        extra_limits = [self.settings.generate_images] if use_generate_limits else []
        return StudySample.from_examples(
            filter_labelled(self.examples), self.settings.images, *extra_limits
        )

    def build_setup(self, sample: StudySample, seeds: Sequence[int]) -> StudySetup:
        vlm = self.vlm
        return StudySetup(
            project=self.name,
            base=vlm.resolve_directory().resolve().name if vlm.is_local else vlm.base,
            image_size=self.image_settings.size,
            seeds=tuple(seeds),
            training_images=len(filter_by_split(self.examples, "train")),
            validation_images=len(sample.validation),
            test_images=len(sample.test),
            split=sample.reported_split,
        )


@dataclass(frozen=True)
class Trial:
    """One run of one model."""

    model: str
    seed: int = 0
    """An offset added to the seeds in params.yaml, so 0 reproduces the pipeline's run."""
    corruption_fraction: float = 0
    prompt: str | None = None

    def __str__(self) -> str:
        corruption = (
            f", {self.corruption_fraction:.0%} corrupted" if self.corruption_fraction else ""
        )
        prompt = f", prompt {self.prompt!r}" if self.prompt else ""
        return f"{self.model}, seed {self.seed}{corruption}{prompt}"


@dataclass(frozen=True)
class TrialResult:
    """A model's predictions for a sample, in the sample's order."""

    validation: BaselinePredictions
    test: BaselinePredictions | None
    cost: RunCost

    @property
    def reported_predictions(self) -> BaselinePredictions:
        return self.test or self.validation
