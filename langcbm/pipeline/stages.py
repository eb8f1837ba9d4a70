"""The stages of dvc.yaml, in order. Each reads and writes the files in `paths`.

Imports are inside the functions because each stage is a separate process, and torch, MLflow and
Great Expectations take seconds to import. A stage's fingerprint covers its function, the top-level
names that it uses and the modules that those import, so editing one stage does not rerun another.
"""

from __future__ import annotations

import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from langcbm.errors import LangCBMError
from langcbm.pipeline import paths
from langcbm.serialization import read_params

if TYPE_CHECKING:
    from langcbm.concepts.schema import Schema
    from langcbm.vlm.backends.local import TrainedVlm

_ACTIVATION_RANGE_IMAGE_COUNT = 64
_ADAPTER_DIRECTORIES = {"sft": paths.SFT_ADAPTER, "grpo": paths.GRPO_ADAPTER}


def prepare_examples() -> None:
    """Read the annotations, hash the images, assign the splits and add the confirmed cases."""
    from langcbm.concepts.schema import Schema
    from langcbm.data.confirmed import CASES_DIRECTORY_NAME, merge_confirmed_cases
    from langcbm.data.examples import write_examples
    from langcbm.data.sources import copy_test_sample, load_dataset, read_data_settings

    settings = read_data_settings(paths.PARAMS)
    schema = Schema.load(paths.SCHEMA)
    source = load_dataset(settings, schema, paths.DATA, paths.PREPARED / "images")
    dataset = merge_confirmed_cases(source, schema, paths.DATA / CASES_DIRECTORY_NAME)
    write_examples(dataset.examples, paths.EXAMPLES)
    (paths.PREPARED / "notes.json").write_text(json.dumps(dataset.notes, indent=2) + "\n")
    copy_test_sample(dataset.examples, paths.SAMPLE)
    print(*dataset.notes, sep="\n")


def plan_training() -> None:
    """Record whether SFT is enabled, and check the settings and models of the stages after it."""
    from langcbm.bottleneck.judge.settings import JudgeSettings
    from langcbm.data.examples import read_examples
    from langcbm.evaluation.card.subgroups import CardSettings, find_subgroup_columns
    from langcbm.training.settings import ExtractorSettings, GrpoSettings, TrainingSettings

    training = TrainingSettings.from_params("training")
    grpo, judge = GrpoSettings.from_params("grpo"), JudgeSettings.from_params("judge")
    extractor = ExtractorSettings.from_params("extractor")
    # An unknown column, or a model that cannot be downloaded, must fail before hours of training.
    examples = read_examples(paths.EXAMPLES, include_unlabelled=True)
    find_subgroup_columns(CardSettings.from_params("card").subgroups, examples)
    if extractor.kind == "distilled":
        extractor.resolve_encoder_directory()
    uses_judge = extractor.kind == "judge" or (training.has_grpo and grpo.reward == "judge")
    if uses_judge and judge.url is None:
        judge.resolve_directory()
    # train_sft depends on this file and not on the mode, so that adding GRPO does not repeat SFT.
    paths.OUTPUTS.mkdir(exist_ok=True)
    paths.SFT_ENABLED.write_text(json.dumps(training.has_sft))


def verbalize_annotations() -> None:
    """Write each annotation as target sentences, in the order in which training reads them."""
    from langcbm.concepts.schema import Schema
    from langcbm.data.examples import filter_by_split, read_examples
    from langcbm.data.targets import (
        SftTargetSettings,
        TargetSettings,
        verbalize_examples,
        write_targets,
    )

    settings, sft = TargetSettings.from_params("targets"), SftTargetSettings.from_params("sft")
    examples = read_examples(paths.EXAMPLES, include_unlabelled=True)
    targets = verbalize_examples(examples, Schema.load(paths.SCHEMA), settings, sft)
    write_targets(targets, paths.TARGETS)
    training_ids = {example.id for example in filter_by_split(examples, "train")}
    sampled_ids = [target.id for target in targets if target.id in training_ids]
    print(
        f"Training will see {len(set(sampled_ids)):,} of {len(training_ids):,} images, "
        f"in {len(sampled_ids):,} views."
    )


def validate_data() -> None:
    """Check the data and the targets, and stop the pipeline if a check fails."""
    from langcbm.bottleneck.abstention import AbstentionSettings
    from langcbm.concepts.schema import Schema
    from langcbm.data.checks.audit import (
        CheckSettings,
        run_checks,
        summarize_check,
        write_audit_report,
    )
    from langcbm.data.examples import read_examples
    from langcbm.data.targets import SftTargetSettings, TargetSettings, read_targets
    from langcbm.scoring.gate import GateSettings
    from langcbm.training.classifier import ClassifierSettings
    from langcbm.training.descriptions import DescribeSettings
    from langcbm.training.label_ceiling import measure_oracle_accuracy

    report_path, marker_path = paths.CHECKS / "report.html", paths.CHECKS / "passed"
    marker_path.unlink(missing_ok=True)
    # An invalid setting of a later stage must fail now, and not after an hour of training.
    DescribeSettings.from_params("describe")
    ClassifierSettings.from_params("classifier")
    AbstentionSettings.from_params("abstention")
    GateSettings.from_params("gate")
    schema = Schema.load(paths.SCHEMA)
    examples = read_examples(paths.EXAMPLES, include_unlabelled=True)
    audit = run_checks(
        schema,
        examples,
        read_targets(paths.TARGETS),
        CheckSettings.from_params("checks"),
        fixed_order=TargetSettings.from_params("targets").order == "fixed",
        schema_order_fraction=SftTargetSettings.from_params("sft").schema_order_fraction,
        oracle_accuracy=measure_oracle_accuracy(schema, examples),
    )
    write_audit_report(audit, json.loads((paths.PREPARED / "notes.json").read_bytes()), report_path)
    for warning in audit.filter_checks("warning"):
        print(summarize_check(warning, limit=3))
    if failures := audit.filter_checks("failed"):
        summary = "\n".join(summarize_check(failure, limit=10) for failure in failures)
        raise LangCBMError(
            f"The data is not fit to train on.\n{summary}\nFull report: {report_path}"
        )
    # Training depends on this file, so its content must not vary with the checks' settings.
    marker_path.write_text("passed\n", encoding="utf-8")
    print(f"The data passed its checks. Full report: {report_path}")


def train_sft_adapter() -> None:
    """Fine-tune the VLM to describe concepts, and log the adapter to the registry."""
    if not json.loads(paths.SFT_ENABLED.read_bytes()):
        paths.SFT.mkdir()
        paths.SFT_LOSSES.write_text("step,loss\n")  # `dvc plots` reads it in every mode
        return

    from langcbm.concepts.schema import Schema
    from langcbm.data.examples import read_examples
    from langcbm.data.targets import read_targets
    from langcbm.pipeline.fingerprint import hash_sft_inputs
    from langcbm.pipeline.tracking.runs import read_model_name
    from langcbm.pipeline.tracking.training_runs import track_training_run
    from langcbm.training.sft.config import SftRunConfig
    from langcbm.training.sft.train import train_sft
    from langcbm.training.trainer import (
        is_main_process,
        prepare_checkpoint_directory,
        relaunch_distributed,
    )

    relaunch_distributed()
    params = read_params()
    sections = {name: params[name] for name in SftRunConfig.model_fields}
    config = SftRunConfig.parse(sections, paths.PARAMS)
    schema, targets = Schema.load(paths.SCHEMA), read_targets(paths.TARGETS)
    examples = read_examples(paths.EXAMPLES, include_unlabelled=True)
    inputs_hash = hash_sft_inputs(config, schema, examples, targets)
    checkpoint_root = paths.CHECKPOINTS / "sft"
    run = track_training_run(read_model_name(), "adapter", paths.SFT_ADAPTER, sections)
    with run if is_main_process() else nullcontext(print) as log:
        train_sft(
            config,
            schema,
            examples,
            targets,
            checkpoint_directory=prepare_checkpoint_directory(checkpoint_root, inputs_hash),
            output_directory=paths.SFT,
            log=log,
        )
    if is_main_process():
        paths.SFT_HASH.write_text(inputs_hash)  # lets the studies reuse this adapter
        shutil.rmtree(checkpoint_root)


def train_grpo_adapter() -> None:
    """Reward the VLM for each correct concept, and log the adapter to the registry."""
    from langcbm.bottleneck.judge.judge import write_judgments
    from langcbm.training.settings import TrainingSettings

    training = TrainingSettings.from_params("training")
    if not training.has_grpo:
        write_judgments({}, paths.JUDGMENTS)
        return

    from langcbm.concepts.schema import Schema
    from langcbm.data.examples import read_examples
    from langcbm.pipeline.fingerprint import hash_grpo_inputs
    from langcbm.pipeline.tracking.runs import read_model_name
    from langcbm.pipeline.tracking.training_runs import track_training_run
    from langcbm.training.grpo.train import GrpoRunConfig, train_grpo
    from langcbm.training.trainer import (
        is_main_process,
        prepare_checkpoint_directory,
        relaunch_distributed,
    )

    relaunch_distributed()
    params = read_params()
    sections = {name: params[name] for name in GrpoRunConfig.model_fields}
    config = GrpoRunConfig.parse(sections, paths.PARAMS)
    schema = Schema.load(paths.SCHEMA)
    examples = read_examples(paths.EXAMPLES, include_unlabelled=True)
    initial_adapter = paths.SFT_ADAPTER if training.has_sft else None
    inputs_hash = hash_grpo_inputs(config, schema, examples, initial_adapter)
    checkpoint_root = paths.CHECKPOINTS / "grpo"
    sections["training"] = params["training"]
    run = track_training_run(read_model_name(), "grpo-adapter", paths.GRPO_ADAPTER, sections)
    with run if is_main_process() else nullcontext(print) as log:
        judgments = train_grpo(
            config,
            schema,
            examples,
            initial_adapter=initial_adapter,
            checkpoint_directory=prepare_checkpoint_directory(checkpoint_root, inputs_hash),
            output_directory=paths.GRPO,
            log=log,
        )
    if is_main_process():
        write_judgments(judgments, paths.JUDGMENTS)
        shutil.rmtree(checkpoint_root)


def distil_extractor() -> None:
    """Build the extractor from the schema and the judgments made during GRPO."""
    from langcbm.bottleneck.judge.judge import read_judgments
    from langcbm.bottleneck.judge.settings import JudgeSettings
    from langcbm.concepts.schema import Schema
    from langcbm.training.distillation.build import build_extractor
    from langcbm.training.settings import ExtractorSettings

    settings, judge = ExtractorSettings.from_params("extractor"), JudgeSettings.from_params("judge")
    schema = Schema.load(paths.SCHEMA)
    judgments = read_judgments(paths.JUDGMENTS, schema)
    build_extractor(schema, settings, paths.EXTRACTOR, judgments, judge)


def choose_adapter() -> None:
    """Select the adapter that does better on validation data, or the only one that was trained."""
    from langcbm.evaluation.report import AdapterSelection
    from langcbm.training.settings import TrainingSettings

    training = TrainingSettings.from_params("training")
    if training.has_sft and training.has_grpo:
        from langcbm.bottleneck.extractor import open_extractor
        from langcbm.concepts.schema import Schema
        from langcbm.data.examples import read_examples
        from langcbm.training.adapter_selection import compare_adapters
        from langcbm.training.descriptions import DescribeSettings

        schema = Schema.load(paths.SCHEMA)
        selection = compare_adapters(
            {
                "sft": _open_trained_vlm(paths.SFT_ADAPTER, schema),
                "grpo": _open_trained_vlm(paths.GRPO_ADAPTER, schema),
            },
            open_extractor(paths.EXTRACTOR, schema),
            read_examples(paths.EXAMPLES),
            DescribeSettings.from_params("describe").readouts,
            training.comparison_images,
        )
    else:
        selection = AdapterSelection(shipped="sft" if training.has_sft else "grpo")
    shutil.copytree(
        _ADAPTER_DIRECTORIES[selection.shipped], paths.ADAPTER, copy_function=shutil.copyfile
    )
    selection.write_json(paths.ADAPTER_SELECTION)
    paths.ADAPTER_SELECTION_METRICS.write_text(json.dumps(selection.to_metrics(), indent=2))
    print(selection.format_summary())


def describe_splits() -> None:
    """Describe the held-out images with each readout, and training images with the best one."""
    from langcbm.bottleneck.extractor import open_extractor
    from langcbm.concepts.schema import Schema
    from langcbm.data.examples import filter_by_split, read_examples
    from langcbm.images.preprocessing import ImageSettings
    from langcbm.training.descriptions import (
        DescribeSettings,
        describe_examples,
        sample_stratified,
        write_vlm_outputs,
    )
    from langcbm.training.readout_selection import choose_readout_by_concepts
    from langcbm.vlm.generate import GenerateReadout
    from langcbm.vlm.hardware import has_int8

    settings, image = DescribeSettings.from_params("describe"), ImageSettings.from_params("image")
    schema, examples = Schema.load(paths.SCHEMA), read_examples(paths.EXAMPLES)
    vlm = _open_trained_vlm(paths.ADAPTER, schema)
    train = sample_stratified(filter_by_split(examples, "train"), settings.train_images)
    held_out = [example for example in examples if example.split != "train"]

    paths.DESCRIPTIONS.mkdir()
    readouts = [name for name in settings.readouts if name != "one-pass-int8" or has_int8()]
    if "one-pass-int8" in readouts:
        stride = len(train) // _ACTIVATION_RANGE_IMAGE_COUNT + 1
        vlm.save_activation_ranges(example.image for example in train[::stride])
    held_out_outputs = {
        name: describe_examples(vlm.load_readout(name), held_out, image, name) for name in readouts
    }
    for name, outputs in held_out_outputs.items():
        write_vlm_outputs(outputs, paths.DESCRIPTIONS / f"{name}.parquet")
    if "generate" in readouts:
        canaries = GenerateReadout(vlm.load_backbone(), schema).record_canaries(image.size)
        canaries.write_json(paths.CANARIES)
    extractor = open_extractor(paths.EXTRACTOR, schema)
    best_readout = choose_readout_by_concepts(
        schema, extractor, filter_by_split(examples, "validation"), held_out_outputs
    )
    outputs = describe_examples(vlm.load_readout(best_readout), train, image, "training images")
    write_vlm_outputs(outputs, paths.TRAINING_DESCRIPTIONS)


def _open_trained_vlm(adapter_directory: Path, schema: Schema) -> TrainedVlm:
    from langcbm.images.preprocessing import ImageSettings
    from langcbm.vlm.backends.local import TrainedVlm
    from langcbm.vlm.settings import VlmSettings

    settings = VlmSettings.from_params("vlm")
    return TrainedVlm(
        settings.resolve_directory(),
        adapter_directory,
        paths.ACTIVATION_RANGES,
        settings.prompt,
        ImageSettings.from_params("image"),
        schema,
    )


def fit_label_classifier() -> None:
    """Fit the classifier on the training images' concepts, and log it to the registry."""
    from langcbm.bottleneck.extractor import open_extractor
    from langcbm.concepts.schema import Schema
    from langcbm.data.examples import read_examples
    from langcbm.pipeline.tracking.runs import read_model_name
    from langcbm.pipeline.tracking.training_runs import track_training_run
    from langcbm.scoring.bundle import CLASSIFIER_FILENAME
    from langcbm.training.classifier import ClassifierSettings, export_classifier, fit_classifier
    from langcbm.training.descriptions import read_vlm_outputs

    settings, schema = ClassifierSettings.from_params("classifier"), Schema.load(paths.SCHEMA)
    outputs = read_vlm_outputs(paths.TRAINING_DESCRIPTIONS)
    train = [example for example in read_examples(paths.EXAMPLES) if example.id in outputs]
    extractor = open_extractor(paths.EXTRACTOR, schema)
    extractions = extractor.extract([outputs[example.id].description for example in train])
    concepts = [extraction.concepts for extraction in extractions]
    labels = [example.label for example in train]
    annotations = [example.annotation for example in train]

    sections = {"classifier": settings.model_dump()}
    with track_training_run(read_model_name(), "classifier", paths.CLASSIFIER, sections):
        classifier = fit_classifier(concepts, labels, schema, settings, annotations)
        paths.CLASSIFIER.mkdir()
        (paths.CLASSIFIER / CLASSIFIER_FILENAME).write_bytes(export_classifier(classifier, schema))


def export_model_directory() -> None:
    """Calibrate and gate each readout on validation data, and write the model directory."""
    from langcbm.bottleneck.abstention import AbstentionSettings
    from langcbm.data.examples import read_examples
    from langcbm.images.preprocessing import ImageSettings
    from langcbm.scoring.bundle import CLASSIFIER_FILENAME, read_manifest
    from langcbm.scoring.gate import GateSettings
    from langcbm.training.descriptions import (
        DescribeSettings,
        read_held_out_outputs,
        read_vlm_outputs,
    )
    from langcbm.training.export import TrainedComponents, export_model
    from langcbm.vlm.settings import VlmSettings

    components = TrainedComponents(
        VlmSettings.from_params("vlm"),
        ImageSettings.from_params("image"),
        paths.SCHEMA,
        paths.ADAPTER,
        [
            *paths.EXTRACTOR.iterdir(),
            paths.CLASSIFIER / CLASSIFIER_FILENAME,
            *(path for path in (paths.ACTIVATION_RANGES, paths.CANARIES) if path.exists()),
        ],
    )
    readouts = DescribeSettings.from_params("describe").readouts
    export_model(
        components,
        read_examples(paths.EXAMPLES, include_unlabelled=True),
        read_held_out_outputs(paths.DESCRIPTIONS, readouts),
        read_vlm_outputs(paths.TRAINING_DESCRIPTIONS),
        GateSettings.from_params("gate"),
        AbstentionSettings.from_params("abstention"),
        paths.MODEL,
    )
    manifest = read_manifest(paths.MODEL)
    for name, record in manifest.readouts.items():
        metrics = record.validation
        macro_f1 = f"{f1.value:.1%}" if (f1 := metrics.concept_macro_f1) else "not measurable"
        print(
            f"{name}: validation macro-F1 {macro_f1}, "
            f"with {metrics.scored_count:,} of {metrics.images:,} images scored.",
            *record.gate_failures,
        )
    print(
        f"The model uses {manifest.readout}.", manifest.readouts[manifest.readout].threshold_warning
    )


def evaluate_model() -> None:
    """Report each readout's metrics. This is the only stage that reads test results."""
    from langcbm.data.examples import Split, filter_by_split, read_examples
    from langcbm.evaluation.card.data import CARD_DATA_FILENAME, collect_card_data
    from langcbm.evaluation.card.subgroups import CardSettings, find_subgroup_columns
    from langcbm.evaluation.comparison import VALIDATION_SNAPSHOT_FILENAME, ValidationSnapshot
    from langcbm.evaluation.intervention_curves import compute_evaluation_curves
    from langcbm.evaluation.metrics import compute_metrics
    from langcbm.evaluation.plots import (
        compute_intervention_metrics,
        write_evaluation_plots,
        write_intervention_curves,
    )
    from langcbm.evaluation.report import EvaluationReport
    from langcbm.prediction import Prediction
    from langcbm.scoring.bundle import Bundle
    from langcbm.training.descriptions import read_held_out_outputs
    from langcbm.vlm.outputs import ReadoutName

    bundle = Bundle.open(paths.MODEL)
    examples = read_examples(paths.EXAMPLES, include_unlabelled=True)
    schema, records, readout = bundle.schema, bundle.manifest.readouts, bundle.manifest.readout
    subgroups = find_subgroup_columns(CardSettings.from_params("card").subgroups, examples)
    outputs = read_held_out_outputs(paths.DESCRIPTIONS, records)
    classifiers = {name: bundle.load_selective_classifier(name) for name in outputs}

    def predict_split(name: ReadoutName, split: Split) -> list[Prediction]:
        return classifiers[name].predict_labels(
            [outputs[name][example.id] for example in filter_by_split(examples, split)]
        )

    split: Split = "test" if filter_by_split(examples, "test") else "validation"
    held_out = filter_by_split(examples, split)
    predictions = {name: predict_split(name, split) for name in classifiers}
    readout_metrics = {
        name: compute_metrics(schema, held_out, predictions[name]) for name in outputs
    }
    report = EvaluationReport(
        readout=readout,
        validation={name: record.validation for name, record in records.items()},
        test=readout_metrics if split == "test" else {},
    )
    curves = compute_evaluation_curves(
        classifiers[readout].bottleneck, held_out, predictions[readout]
    )
    card_data = collect_card_data(schema, examples, split, predictions[readout], subgroups, curves)
    metrics = report.to_metrics() | compute_intervention_metrics(curves, split)
    snapshot = ValidationSnapshot.from_predictions(examples, predict_split(readout, "validation"))

    write_evaluation_plots(schema, held_out, predictions[readout], paths.EVALUATION / "plots")
    write_intervention_curves(curves, paths.EVALUATION / "plots")
    report.write_json(paths.EVALUATION / "figures.json")
    card_data.write_json(paths.EVALUATION / CARD_DATA_FILENAME)
    snapshot.write_json(paths.EVALUATION / VALIDATION_SNAPSHOT_FILENAME)
    (paths.EVALUATION / "metrics.json").write_text(json.dumps(metrics, indent=2))


def register_version() -> None:
    """Register the model unless the store has it, and make it `candidate` if it passes the gate."""
    from langcbm.pipeline.tracking.promotion import format_promote_command
    from langcbm.pipeline.tracking.registration import register_model
    from langcbm.pipeline.tracking.runs import read_model_name
    from langcbm.scoring.gate import GateSettings

    result = register_model(read_model_name(), GateSettings.from_params("gate"))
    result.write_json(paths.REGISTERED)
    if result.gate_failures:
        print(f"{result.uri} failed the quality gate, so it will not score:")
        print(*(f"  {failure}" for failure in result.gate_failures), sep="\n")
    else:
        print(f"{result.uri} passed the quality gate and is the candidate. To put it to use:")
        print(f"  {format_promote_command(result.name, result.version)}")


def score_sample() -> None:
    """Score the sample directory with the version that was just registered."""
    from langcbm.deploy.batch.job import Job
    from langcbm.deploy.batch.run import run_job
    from langcbm.pipeline.tracking.registration import RegistrationResult

    result = RegistrationResult.read_json(paths.REGISTERED)
    paths.SCORES.mkdir()
    if result.gate_failures:
        print(f"{result.uri} failed the quality gate, so it scores nothing.")
    elif any(paths.SAMPLE.iterdir()):
        print(run_job(Job(paths.SAMPLE, result.uri, paths.SCORES / "results.csv")))
