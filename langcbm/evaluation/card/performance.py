"""Build the model card's performance sections: metrics by split, class, subgroup and concept."""

from collections.abc import Iterator, Mapping, Sequence

from langcbm.errors import format_list
from langcbm.evaluation.card.data import (
    SMALL_SLICE_PATIENT_COUNT,
    ModelCardData,
    SamplePrediction,
    SliceMetrics,
)
from langcbm.evaluation.card.document import (
    CardBlock,
    CardPlot,
    CardSection,
    CardTable,
    append_count,
    format_count,
    format_estimate,
    format_percent,
    format_with_interval,
)
from langcbm.evaluation.card.subgroups import MIN_SUBGROUP_PATIENTS, RARE_SUBGROUP_NAME
from langcbm.evaluation.plots import get_intervention_order
from langcbm.scoring.bundle import Manifest
from langcbm.scoring.metrics import Metrics

CARD_METRIC_TITLES = {
    "concept_macro_f1": "Concept macro-F1",
    "label_accuracy": "Label accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "scored_share": "Scored, with no review",
    "scored_accuracy": "Accuracy of those",
}
_MAX_INTERVENTION_STEPS = 4


def build_metrics_section(splits: Mapping[str, Metrics], manifest: Manifest) -> CardSection:
    metrics_by_column = {split.capitalize(): metrics for split, metrics in splits.items()}
    remote = manifest.readouts.get("generate")
    if remote and not remote.gate_failures and manifest.readout != "generate":
        metrics_by_column["Validation, beside a VLM server"] = remote.validation.upgrade()
    rows = [["Images", *(f"{metrics.images:,}" for metrics in metrics_by_column.values())]]
    rows += [
        [
            title,
            *(format_estimate(getattr(metrics, name)) for metrics in metrics_by_column.values()),
        ]
        for name, title in CARD_METRIC_TITLES.items()
    ]
    advice = (
        "Choose between versions on validation figures, and report the test figures."
        if "test" in splits
        else "There is no test split. Validation figures flatter a model that was chosen on them."
    )
    notes = [
        "Brackets hold 95% intervals, and n is the number of images behind a figure. "
        f"A dash marks a figure that the data cannot support. {advice}"
    ]
    if any(metrics.is_version_1 for metrics in metrics_by_column.values()):
        notes.append(
            "An earlier release of LangCBM computed some of these figures. It stored fewer counts, "
            "its intervals are too narrow for small counts, and its macro-F1 includes groups with "
            "only one annotated value, which inflates it. Run dvc repro to compute them again."
        )
    return CardSection("Figures", [CardTable(["Figure", *metrics_by_column], rows), *notes])


def build_class_section(card_data: ModelCardData) -> CardSection:
    titles = {"label_accuracy": "Sensitivity", "precision": "Precision"}
    blocks = [*_build_slice_table("Class", card_data.classes, titles, card_data)]
    return CardSection(
        "By class", [*blocks, CardPlot("confusion.png", "Actual against predicted labels")]
    )


def build_subgroup_sections(card_data: ModelCardData) -> Iterator[CardSection]:
    if not card_data.subgroups:
        advice = "None were asked for. Name columns under card.subgroups in params.yaml."
        yield CardSection("By subgroup", [advice])
    titles = {name: CARD_METRIC_TITLES[name] for name in ("label_accuracy", "concept_macro_f1")}
    for header, slices in card_data.subgroups.items():
        blocks = [*_build_slice_table(header, slices, titles, card_data)]
        if any(subgroup.name == RARE_SUBGROUP_NAME for subgroup in slices):
            blocks += [f"Values that fewer than {MIN_SUBGROUP_PATIENTS} patients share are pooled."]
        if any(subgroup.concept_macro_f1 for subgroup in slices):
            blocks += ["Each macro-F1 covers the concept groups that vary within that subgroup."]
        yield CardSection(f"By {header}", blocks)


def build_calibration_section(
    splits: Mapping[str, Metrics], card_data: ModelCardData
) -> CardSection:
    rows = [
        [
            name.capitalize(),
            append_count(
                format_percent(metrics.label_calibration_error), metrics.label_calibration_count
            ),
            append_count(
                format_percent(metrics.concept_calibration_error), metrics.concept_calibration_count
            ),
        ]
        for name, metrics in splits.items()
    ]
    return CardSection(
        "Calibration",
        [
            "The mean gap between a stated probability and how often it is right. Probabilities "
            f"were fitted on validation data. The plots show the {card_data.split} split.",
            CardTable(["Split", "Label", "Concepts"], rows),
            CardPlot("reliability.png", "Share right against stated probability"),
            CardPlot("risk_coverage.png", "Wrong labels against the share answered"),
        ],
    )


def build_intervention_section(card_data: ModelCardData) -> CardSection:
    title, first_curve = "Correcting concepts", card_data.curves[0]
    if not first_curve.corrections[-1]:
        return CardSection(
            title, [f"Not measured: the {card_data.split} split has no annotations."]
        )
    group_count = len(first_curve.accuracy) - 1
    image_count = card_data.sizes[card_data.split].images
    # Version 1 clamped `correctable_errors` at 0, so the counts come from the accuracies.
    before, after = (round(first_curve.accuracy[step] * image_count) for step in (0, -1))
    direction = "rises" if after > before else "falls"
    change = f"{direction} by {abs(after - before):,}, from {before:,} to"
    steps = [*range(min(group_count, _MAX_INTERVENTION_STEPS)), group_count]
    rows = [
        [
            f"In {get_intervention_order(curve)} order",
            *(format_percent(curve.accuracy[step]) for step in steps),
        ]
        for curve in card_data.curves
    ]
    return CardSection(
        title,
        [
            f"Label accuracy on {format_count(image_count, f'{card_data.split} image')}, as groups "
            "are set to their annotation. "
            "Guided order spends the same number of checks where the model is most in doubt.",
            CardTable(["Mean checks an image", *map(str, steps[:-1]), f"All {group_count}"], rows),
            "With every annotated group corrected, the number of right labels "
            f"{'stays at' if after == before else change} {after:,} of {image_count:,}.",
            CardPlot("interventions.png", "Label accuracy against groups checked"),
        ],
    )


def build_concept_section(splits: Mapping[str, Metrics]) -> CardSection:
    groups = dict.fromkeys(group for metrics in splits.values() for group in metrics.f1_by_group)
    rows = [
        [group, *(format_estimate(metrics.f1_by_group.get(group)) for metrics in splits.values())]
        for group in groups
    ]
    blocks: list[CardBlock] = (
        [CardTable(["Group", *map(str.capitalize, splits)], rows)] if rows else []
    )
    blocks += [
        f"No F1 on the {split} split, and so no part in its macro-F1, for lack of two different "
        f"annotations: {format_list(metrics.unmeasured_groups, 30)}."
        for split, metrics in splits.items()
        if metrics.unmeasured_groups
    ]
    return CardSection("F1 by concept group", blocks or ["No group has an annotation to measure."])


def build_description_section(card_data: ModelCardData) -> CardSection:
    correct = f"{format_count(len(card_data.right), 'right label')} drawn at random"
    errors = f"{format_count(len(card_data.wrong), 'error')}, the most confident"
    if not card_data.right:
        contents = f"{errors}. No label is right"
    elif not card_data.wrong:
        contents = f"{correct}. No label is wrong or withheld"
    else:
        contents = f"{correct}, and {errors}"
    rows = [*map(_format_sample_row, (*card_data.right, *card_data.wrong))]
    return CardSection(
        "Example descriptions",
        [
            f"From the {card_data.split} split: {contents}.",
            CardTable(["Label", "Description", "Where the annotation differs"], rows),
        ],
    )


def _build_slice_table(
    slice_title: str,
    slices: Sequence[SliceMetrics],
    titles: Mapping[str, str],
    card_data: ModelCardData,
) -> Iterator[CardBlock]:
    def format_size(row: SliceMetrics) -> str:
        patients = f", {format_count(row.patients, 'patient')}"
        return (
            f"{row.images:,}{patients * (row.patients < row.images)}{' †' * row.has_few_patients}"
        )

    def format_cell(row: SliceMetrics, name: str) -> str:
        """Show the estimate's count only if it can differ from the row's image count."""
        estimate = getattr(row, name)
        has_other_count = name == "precision" or (estimate and estimate.count != row.images)
        return format_estimate(estimate) if has_other_count else format_with_interval(estimate)

    column_titles = {**titles, "scored_share": "Scored"}
    yield CardTable(
        [
            slice_title,
            "Training images",
            f"{card_data.split.capitalize()} images",
            *column_titles.values(),
        ],
        [
            [row.name, f"{row.training_images:,}", format_size(row)]
            + [format_cell(row, name) for name in column_titles]
            for row in slices
        ],
    )
    if any(row.has_few_patients for row in slices):
        unit = "patients" if card_data.sizes[card_data.split].patients else "images"
        yield (
            f"† Under {SMALL_SLICE_PATIENT_COUNT} {unit}: "
            "too few to show that the model works for them."
        )


def _format_sample_row(sample: SamplePrediction) -> list[str]:
    if sample.label == sample.actual:
        outcome = f"Right: {sample.actual}"
    elif sample.label is None:
        outcome = f"Withheld, for {sample.actual}"
    else:
        outcome = f"Wrong: {sample.label}, for {sample.actual}"
    confidence_text = (
        "" if sample.confidence is None else f", {format_percent(sample.confidence)} sure"
    )
    missed = (f"{group}: {', '.join(values) or 'none'}" for group, values in sample.missed.items())
    return [
        f"{outcome} ({sample.status}{confidence_text})",
        sample.description,
        "; ".join(missed) or ("Nowhere" if sample.is_annotated else "Not annotated"),
    ]
