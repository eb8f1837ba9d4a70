"""Assembles the model directory from the trained components, and validates its readouts."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from langcbm.bottleneck.abstention import AbstentionSettings
from langcbm.bottleneck.calibration import Calibration
from langcbm.bottleneck.extractor import copy_judge, read_judge_settings
from langcbm.bottleneck.ood import OodDetector
from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example, filter_by_split, hash_examples
from langcbm.hashing import hash_files
from langcbm.images.preprocessing import ImageSettings
from langcbm.scoring import bundle
from langcbm.scoring.gate import GateSettings, GateThresholds
from langcbm.training.readout_selection import choose_readout, evaluate_readouts
from langcbm.vlm.outputs import ReadoutName, VlmOutput
from langcbm.vlm.settings import VlmSettings


@dataclass(frozen=True)
class TrainedComponents:
    vlm: VlmSettings
    image_settings: ImageSettings
    schema_path: Path
    adapter_directory: Path
    files: Sequence[Path]
    """The extractor's, the classifier's and the readouts' files, which keep their names."""


def export_model(
    components: TrainedComponents,
    examples: Sequence[Example],
    outputs: Mapping[ReadoutName, Mapping[str, VlmOutput]],
    training_outputs: Mapping[str, VlmOutput],
    gate: GateSettings,
    abstention: AbstentionSettings,
    directory: Path,
) -> bundle.Manifest:
    """Write the model to `directory`, with its OOD detector, calibration and gate results.

    Args:
        outputs: By readout, in order of preference, and example id. Only validation rows are used.
        training_outputs: By example id. The OOD detector is fitted on these.
    """
    schema = Schema.load(components.schema_path)
    shutil.copytree(
        components.adapter_directory,
        directory / bundle.ADAPTER_DIRECTORY_NAME,
        copy_function=shutil.copyfile,
    )
    shutil.copyfile(components.schema_path, directory / bundle.SCHEMA_FILENAME)
    for path in components.files:
        shutil.copyfile(path, directory / path.name)
    if (judge := read_judge_settings(directory)) and Path(judge.model).is_dir():
        copy_judge(directory)
    vlm = components.vlm
    if vlm.is_local:  # no revision pins a local directory, and other machines lack it
        bundle.copy_base_model(vlm.resolve_directory(), directory)
        vlm = VlmSettings(base=Path(vlm.base).resolve().name, prompt=vlm.prompt)

    validation = filter_by_split(examples, "validation")
    bottleneck = bundle.open_bottleneck(directory, schema, Calibration())
    ood_detector = _fit_ood_detector(bottleneck.classifier.classes, examples, training_outputs)
    ood_detector.save(directory / bundle.OOD_DETECTOR_FILENAME)
    results = evaluate_readouts(bottleneck, ood_detector, validation, outputs, gate, abstention)
    manifest = bundle.Manifest(
        vlm=vlm,
        image=components.image_settings,
        data_hash=hash_examples(examples),
        readout=choose_readout(results),
        readouts=results,
        files=hash_files(directory),
        floors=GateThresholds.from_settings(gate),
    )
    manifest.write_json(directory / bundle.MANIFEST_FILENAME)
    return manifest


def _fit_ood_detector(
    classes: Sequence[str], examples: Sequence[Example], by_id: Mapping[str, VlmOutput]
) -> OodDetector:
    described = [example for example in filter_by_split(examples, "train") if example.id in by_id]
    outputs, labels = [by_id[e.id] for e in described], [e.label for e in described]
    return OodDetector.fit(outputs, labels, classes)
