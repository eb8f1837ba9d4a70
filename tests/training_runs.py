"""Trains tiny models through the package's training code."""

from langcbm.bottleneck.abstention import AbstentionSettings
from langcbm.bottleneck.extractor_graph import export_extractor
from langcbm.data.examples import filter_by_split
from langcbm.data.targets import TargetSettings, verbalize_examples
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.images.preprocessing import ImageSettings
from langcbm.scoring.gate import GateSettings
from langcbm.serialization import read_yaml
from langcbm.training.classifier import ClassifierSettings, export_classifier, fit_classifier
from langcbm.training.descriptions import describe_examples
from langcbm.training.export import TrainedComponents, export_model
from langcbm.training.sft.config import SftRunConfig
from langcbm.training.sft.train import train_sft
from langcbm.vlm.backends.local import TrainedVlm
from tests.tiny import IMAGE_SIZE, PROMPT, SCHEMA, SCHEMA_FILE


def make_sft_config(base, **sft):
    """The shipped settings, sized for a tiny model."""
    params = read_yaml(PACKAGE_DATA_DIRECTORY / "params.yaml")
    tuned = {
        "learning_rate": 0.01,
        "language_learning_rate": 0.01,
        "description_share": 1,
        "tower_first": False,
        "probe_share": 0.5,
        "evaluations": 2,
    }
    return SftRunConfig(
        vlm={"base": str(base), "prompt": PROMPT},
        image={"size": IMAGE_SIZE},
        augment={},
        lora=params["lora"],
        sft=params["sft"] | tuned | sft,
    )


def train_tiny_adapter(
    config, examples, output_directory, epochs=20, log=lambda step, metrics: None, schema=SCHEMA
):
    targets = verbalize_examples(examples, schema, TargetSettings(epochs=epochs), config.sft)
    train_sft(
        config,
        schema,
        examples,
        targets,
        checkpoint_directory=output_directory / "checkpoints",
        output_directory=output_directory,
        log=log,
    )
    return output_directory / "adapter"


def make_trained_vlm(base, adapter, schema=SCHEMA):
    ranges = adapter.with_name("ranges.safetensors")
    return TrainedVlm(base, adapter, ranges, PROMPT, ImageSettings(size=IMAGE_SIZE), schema)


def export_tiny_model(config, adapter, examples, directory, more_files=()):
    train_examples = filter_by_split(examples, "train")
    classifier = fit_classifier(
        [e.annotation for e in train_examples],
        [e.label for e in train_examples],
        SCHEMA,
        ClassifierSettings(),
    )
    classifier_file = adapter.with_name("classifier.onnx")
    classifier_file.write_bytes(export_classifier(classifier, SCHEMA))
    vlm = make_trained_vlm(config.vlm.resolve_directory(), adapter)
    validation = filter_by_split(examples, "validation")
    validation_outputs = {
        name: describe_examples(vlm.load_readout(name), validation, config.image, name)
        for name in ("one-pass", "generate")
    }
    extractor_file = adapter.with_name("extractor.onnx")
    extractor_file.write_bytes(export_extractor(SCHEMA))
    files = [extractor_file, classifier_file, *more_files]
    components = TrainedComponents(config.vlm, config.image, SCHEMA_FILE, adapter, files)
    gate = GateSettings.from_params("gate", PACKAGE_DATA_DIRECTORY / "params.yaml")
    train_outputs = describe_examples(
        vlm.load_readout("one-pass"), train_examples, config.image, "training images"
    )
    export_model(
        components,
        examples,
        validation_outputs,
        train_outputs,
        gate,
        AbstentionSettings(),
        directory,
    )
    return directory
