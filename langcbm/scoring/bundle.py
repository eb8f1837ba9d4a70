"""The model directory: all that one version pins. It holds no pickle and no training image."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal, Self

from pydantic import Field

from langcbm.bottleneck.abstention import AbstentionThresholds, SelectiveClassifier
from langcbm.bottleneck.calibration import Calibration
from langcbm.bottleneck.classifier import Classifier
from langcbm.bottleneck.decision import Bottleneck
from langcbm.bottleneck.extractor import open_extractor
from langcbm.bottleneck.ood import OodDetector
from langcbm.concepts.schema import Schema
from langcbm.errors import LangCBMError, format_list
from langcbm.hashing import hash_file, hash_text
from langcbm.images.preprocessing import ImageSettings
from langcbm.scoring.gate import GateThresholds
from langcbm.scoring.metrics import Metrics, PredictionFrequencies
from langcbm.serialization import StrictModel
from langcbm.vlm.outputs import ReadoutName
from langcbm.vlm.settings import VlmSettings, list_model_files

MODEL_FORMAT_VERSION: Final = 2

MANIFEST_FILENAME = "model.json"
SCHEMA_FILENAME = "concepts.yaml"
CLASSIFIER_FILENAME = "classifier.onnx"
ADAPTER_DIRECTORY_NAME = "adapter"
ACTIVATION_RANGES_FILENAME = "ranges.safetensors"
OOD_DETECTOR_FILENAME = "novelty.npz"
CANARIES_FILENAME = "canaries.json"
BASE_MODEL_DIRECTORY_NAME = "base"


class ValidatedReadout(StrictModel):
    """One readout's calibration, thresholds and metrics, from the validation split."""

    calibration: Calibration
    thresholds: AbstentionThresholds
    validation: Metrics
    frequencies: PredictionFrequencies
    gate_failures: tuple[str, ...]

    @property
    def threshold_warning(self) -> str:
        """A warning about the thresholds for the model's owner, or an empty string."""
        max_error, scored_count = self.thresholds.max_error, self.validation.scored_count
        max_error_text = f"{100 * max_error:g}%"
        if not scored_count:
            return f"It cannot keep errors within {max_error_text}, so every image goes to review."
        if scored_count * max_error < 1:
            return (
                f"It scored {scored_count:,} of the validation images ({self.validation.images:,} "
                f"in all): too few to show an error rate of {max_error_text}."
            )
        return ""


class Release(StrictModel):
    """The metadata that registration adds to a model."""

    name: str
    content_hash: str
    version: int | None = None
    """Set on download, since a copy of a version gets a different number."""
    gate_failures: tuple[str, ...] = ()
    """The gate's failures in the comparison with the champion."""
    champion_margin: float | None = None
    """The `gate.champion_margin` under which `gate_failures` was computed, if recorded."""


class Manifest(StrictModel):
    """`model.json`."""

    format_version: Literal[1, 2] = MODEL_FORMAT_VERSION
    vlm: VlmSettings
    image: ImageSettings
    data_hash: str
    readout: ReadoutName
    readouts: dict[ReadoutName, ValidatedReadout]
    files: dict[str, str]
    """The SHA-256 of every other file in the directory."""
    release: Release | None = None
    floors: GateThresholds | None = Field(default=None, exclude_if=lambda floors: floors is None)
    """The gate's settings at export. Format 1 did not record them."""

    @property
    def validation(self) -> Metrics:
        return self.readouts[self.readout].validation

    @property
    def gate_failures(self) -> tuple[str, ...]:
        release_failures = self.release.gate_failures if self.release else ()
        return self.readouts[self.readout].gate_failures + release_failures

    @property
    def content_hash(self) -> str:
        if self.release:
            return self.release.content_hash
        if self.format_version == 1:  # only the keys that its file holds, so the hash is stable
            added_keys = {"image": {"decoder_version"}}
            return hash_text(self.model_dump_json(exclude_unset=True, exclude=added_keys))
        return hash_text(self.model_dump_json())

    @property
    def version(self) -> str:
        """`NAME/VERSION` for a registered model, and otherwise the start of its content hash."""
        if self.release and self.release.version:
            return f"{self.release.name}/{self.release.version}"
        return self.content_hash[:12]


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: Manifest
    schema: Schema

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Read `directory` and verify each file's hash. `Model` checks the gate's result."""
        manifest = read_manifest(directory)
        damaged_files = [
            name
            for name, digest in manifest.files.items()
            if not (directory / name).is_file() or hash_file(directory / name) != digest
        ]
        if damaged_files:
            raise LangCBMError(
                f"The model in {directory} is damaged: "
                f"{format_list(damaged_files)} changed or went missing."
            )
        return cls(directory, manifest, Schema.load(directory / SCHEMA_FILENAME))

    def resolve_base_directory(self) -> Path:
        """Return the bundled copy of the base model if there is one, or else the hub's."""
        bundled_directory = self.directory / BASE_MODEL_DIRECTORY_NAME
        return (
            bundled_directory
            if bundled_directory.is_dir()
            else self.manifest.vlm.resolve_directory()
        )

    def bottleneck(self, readout: ReadoutName) -> Bottleneck:
        return open_bottleneck(
            self.directory, self.schema, self.manifest.readouts[readout].calibration
        )

    def load_selective_classifier(self, readout: ReadoutName) -> SelectiveClassifier:
        bottleneck = self.bottleneck(readout)
        ood_detector = OodDetector.load(
            self.directory / OOD_DETECTOR_FILENAME, bottleneck.classifier.classes
        )
        return SelectiveClassifier(
            bottleneck, ood_detector, self.manifest.readouts[readout].thresholds
        )


def open_bottleneck(directory: Path, schema: Schema, calibration: Calibration) -> Bottleneck:
    classifier = Classifier((directory / CLASSIFIER_FILENAME).read_bytes())
    return Bottleneck(schema, open_extractor(directory, schema), classifier, calibration)


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_FILENAME
    if not path.is_file():
        raise LangCBMError(f"{directory} is not a model directory: it has no {MANIFEST_FILENAME}.")
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise LangCBMError(f"{path} is damaged: {error!r}") from error
    if version not in range(1, MODEL_FORMAT_VERSION + 1):
        raise LangCBMError(
            f"{path} has format {version}, and this LangCBM reads up to {MODEL_FORMAT_VERSION}. "
            "Upgrade it."
        )
    if version == 1 and isinstance(content.get("image"), dict):
        content["image"]["decoder_version"] = 1
    return Manifest.parse(content, path)


def copy_base_model(base_directory: Path, directory: Path) -> None:
    """Copy the base model into the model directory `directory`, to make it self-contained."""
    (directory / BASE_MODEL_DIRECTORY_NAME).mkdir()
    for file in list_model_files(base_directory):
        shutil.copyfile(file, directory / BASE_MODEL_DIRECTORY_NAME / file.name)
