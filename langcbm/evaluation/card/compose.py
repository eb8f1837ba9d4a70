"""Assemble a version's model card, and build its gate, comparison and provenance sections."""

from collections.abc import Iterator, Sequence

from langcbm.errors import format_list
from langcbm.evaluation.card import performance
from langcbm.evaluation.card.data import ModelCardData
from langcbm.evaluation.card.document import (
    MISSING_METRIC_TEXT,
    CardBlock,
    CardSection,
    CardTable,
    ModelCard,
    append_count,
    format_count,
    format_estimate,
    format_percent,
    format_points,
    format_setting,
)
from langcbm.evaluation.card.performance import CARD_METRIC_TITLES
from langcbm.evaluation.card.subgroups import CardSettings
from langcbm.evaluation.comparison import ChampionComparison
from langcbm.evaluation.report import AdapterSelection, EvaluationReport
from langcbm.scoring.bundle import Manifest
from langcbm.scoring.gate import (
    GateThresholds,
    find_failing_classes,
    format_class_sensitivities,
    is_below_threshold,
)
from langcbm.scoring.metrics import Estimate

_THRESHOLDS_TITLE = "The gate's floors"
_GATED_METRICS = ("concept_macro_f1", "label_accuracy")


def build_model_card(
    model_label: str,
    manifest: Manifest,
    settings: CardSettings,
    evaluation: EvaluationReport,
    card_data: ModelCardData,
    comparison: ChampionComparison | None,
    selection: AdapterSelection,
) -> ModelCard:
    """Build the card. `manifest` must be the registered one, which has the full gate result."""
    splits = {"validation": manifest.validation.upgrade()}
    if test := evaluation.test.get(manifest.readout):
        splits["test"] = test.upgrade()
    margin = manifest.release.champion_margin if manifest.release and comparison else None
    sections = [
        CardSection("Intended use", [*_describe_intended_use(settings)]),
        _build_threshold_section(manifest, [row.name for row in card_data.classes]),
        CardSection("Against the champion", [*_describe_champion_comparison(comparison, margin)]),
        performance.build_metrics_section(splits, manifest),
        CardSection("Data and model", [*_describe_data(manifest, card_data)]),
        performance.build_class_section(card_data),
        *performance.build_subgroup_sections(card_data),
        performance.build_calibration_section(splits, card_data),
        performance.build_intervention_section(card_data),
        performance.build_concept_section(splits),
        performance.build_description_section(card_data),
        *(
            [CardSection("SFT against GRPO", [*_describe_adapters(selection)])]
            if selection.candidates
            else []
        ),
    ]
    relaxed = _format_relaxed_settings(manifest, margin)
    headline = _build_gate_result_section(manifest, relaxed)
    return ModelCard(model_label, not manifest.gate_failures, headline, sections, bool(relaxed))


def _build_gate_result_section(manifest: Manifest, relaxed_settings: Sequence[str]) -> CardSection:
    """Build the card's headline. `relaxed_settings` come from `_format_relaxed_settings`."""
    failures = manifest.gate_failures
    title = f"{'Failed' if failures else 'Passed'} the quality gate"
    if relaxed_settings:
        title += ", with lowered requirements"
    lines = list(failures)
    if failures:
        lines.append("It refuses to score, whatever its alias, and so does any copy.")
    lines += relaxed_settings
    if inconclusive := _find_inconclusive_classes(manifest):
        lines.append(
            "Sensitivity is below its floor, on too few validation images to fail the gate, for "
            f"{format_class_sensitivities(inconclusive)}."
        )
    if warning := manifest.readouts[manifest.readout].threshold_warning:
        lines.append(warning)
    lines += [f"Model hash: {manifest.content_hash}", "This is not a certified medical device."]
    return CardSection(title, lines)


def _format_relaxed_settings(manifest: Manifest, champion_margin: float | None) -> list[str]:
    """Return a sentence for each gate setting that was less strict than its default."""
    thresholds, defaults = manifest.floors or GateThresholds(), GateThresholds()
    sentences = [
        f"gate.{name} was lowered to {format_setting(getattr(thresholds, name))}, "
        f"from the default of {format_setting(getattr(defaults, name))}."
        for name in thresholds.find_lowered_thresholds()
    ]
    if champion_margin:
        sentences.append(
            f"gate.champion_margin was raised to {format_setting(champion_margin)}, "
            "from the default of 0%."
        )
    return sentences


def _build_threshold_section(manifest: Manifest, classes: Sequence[str]) -> CardSection:
    """Tabulate each gate threshold and its validation metric. `classes` covers all splits."""
    if (thresholds := manifest.floors) is None:
        note = "The release of LangCBM that exported this model did not record them."
        return CardSection(_THRESHOLDS_TITLE, [note])
    metrics, lowered = manifest.validation, thresholds.find_lowered_thresholds()

    def format_threshold(name: str) -> str:
        default = f", lowered from {format_setting(getattr(GateThresholds(), name))}"
        return format_setting(getattr(thresholds, name)) + (default if name in lowered else "")

    rows = []
    for name in ("concept_macro_f1", "balanced_accuracy"):
        estimate, threshold = getattr(metrics, name), getattr(thresholds, f"min_{name}")
        result = _describe_result(estimate, threshold)
        rows.append(
            [
                CARD_METRIC_TITLES[name],
                format_estimate(estimate),
                format_threshold(f"min_{name}"),
                result,
            ]
        )

    sensitivities, threshold = metrics.sensitivity_by_class, thresholds.min_class_sensitivity
    failing = find_failing_classes(metrics, threshold)
    name, lowest = min((failing or sensitivities).items(), key=lambda item: item[1].value)
    is_inconclusive = not failing and is_below_threshold(lowest, threshold)
    rows.append(
        [
            f"Lowest {'failing ' * bool(failing)}class sensitivity: {name}",
            format_estimate(lowest),
            format_threshold("min_class_sensitivity"),
            "too few images to tell" if is_inconclusive else _describe_result(lowest, threshold),
        ]
    )
    blocks: list[CardBlock] = [CardTable(["Figure", "Validation", "Floor", "Result"], rows)]
    if missing := [name for name in classes if name not in sensitivities]:
        blocks.append(f"Not gated, for lack of validation images: {format_list(missing, 5)}.")
    return CardSection(_THRESHOLDS_TITLE, blocks)


def _describe_result(estimate: Estimate | None, threshold: float) -> str:
    if estimate is None:
        return "not measurable"
    return "not met" if is_below_threshold(estimate, threshold) else "met"


def _find_inconclusive_classes(manifest: Manifest) -> dict[str, Estimate]:
    """Return the classes below `min_class_sensitivity` that did not fail the gate."""
    if manifest.floors is None:
        return {}
    threshold = manifest.floors.min_class_sensitivity
    failing = find_failing_classes(manifest.validation, threshold)
    return {
        name: sensitivity
        for name, sensitivity in manifest.validation.sensitivity_by_class.items()
        if is_below_threshold(sensitivity, threshold) and name not in failing
    }


def _describe_intended_use(settings: CardSettings) -> Iterator[CardBlock]:
    lines = [line for line in (settings.intended_use or "").splitlines() if line.strip()]
    yield from lines or [
        "The owner has not written one. Set card.intended_use in params.yaml, and run dvc repro."
    ]


def _describe_champion_comparison(
    comparison: ChampionComparison | None, margin: float | None
) -> Iterator[CardBlock]:
    if comparison is None:
        yield "When this version was registered, no champion that passed the gate was set."
        return
    paired, excluded_count = comparison.paired, comparison.left_out
    if excluded_count is None:
        overlap_note = (
            "It is not known whether the champion trained on any, which would flatter it."
        )
    elif excluded_count:
        overlap_note = (
            "Left out, as the champion trained on their picture or patient: "
            f"{excluded_count:,} more."
        )
    else:
        overlap_note = "The champion trained on none of the validation images."
    yield (
        f"Version {comparison.champion} was the champion when this one was registered. "
        f"Both answered the same {format_count(paired.ours.images, 'validation image')}. "
        f"{overlap_note}"
    )
    candidate, champion = paired.ours.upgrade(), paired.theirs.upgrade()
    differences = paired.differences
    yield CardTable(
        ["Figure", "This version", "Champion", "Difference in points", "Reading", "95% interval"],
        [
            [
                CARD_METRIC_TITLES[name],
                *_format_comparison_cells(
                    getattr(candidate, name), getattr(champion, name), differences.get(name)
                ),
            ]
            for name in (*_GATED_METRICS, "balanced_accuracy", "scored_share")
        ],
    )
    yield (
        f"Labels that only this version got right: {paired.only_ours_right:,}. "
        f"Only the champion: {paired.only_theirs_right:,}. The gate reads the first two rows, "
        + (
            "with a margin that was not recorded."
            if margin is None
            else f"with a margin of {100 * margin:g} point{'s' * (margin != 0.01)}."
        )
    )


def _format_comparison_cells(
    candidate: Estimate | None, champion: Estimate | None, difference: Estimate | None
) -> list[str]:
    """Return a row's cells. Only the difference has an interval: separate ones would mislead."""
    if not (candidate and champion and difference):
        return [*[MISSING_METRIC_TEXT] * 3, "not measurable", MISSING_METRIC_TEXT]
    cells = [
        format_percent(candidate.value),
        format_percent(champion.value),
        format_points(difference.value),
    ]
    low, high = difference.low, difference.high
    if low == high:  # only in version 1 files
        return [*cells, "no clear change", MISSING_METRIC_TEXT]
    direction = "higher" if low > 0 else "lower" if high < 0 else "no clear change"
    interval = f"{format_points(low)} to {format_points(high)}"
    return [*cells, direction, append_count(interval, difference.count)]


def _describe_data(manifest: Manifest, card_data: ModelCardData) -> Iterator[CardBlock]:
    sizes = card_data.sizes
    rows = [["Images", *(f"{size.images:,}" for size in sizes.values())]]
    if has_patient_ids := any(size.patients for size in sizes.values()):
        rows += [
            [
                "Patients",
                *(f"{s.patients:,}" if s.patients else MISSING_METRIC_TEXT for s in sizes.values()),
            ]
        ]
    yield CardTable(["Split", *map(str.capitalize, sizes)], rows)
    if card_data.reviewed:
        yield f"Training images that came from review: {card_data.reviewed:,}."
    if not has_patient_ids:
        yield "The data names no patients, so one patient's images may lie in several splits."
    yield (
        f"Base model: {manifest.vlm.base}, at {manifest.image.size} pixels, "
        f"with the {manifest.readout} readout. Data hash: {manifest.data_hash[:12]}."
    )


def _describe_adapters(selection: AdapterSelection) -> Iterator[CardBlock]:
    yield selection.format_summary()
    yield CardTable(
        ["Adapter", "Readout", *(CARD_METRIC_TITLES[name] for name in _GATED_METRICS)],
        [
            [
                method.upper(),
                f"{name} (compared)" if name == candidate.readout else name,
                *(format_estimate(getattr(score, metric_name)) for metric_name in _GATED_METRICS),
            ]
            for method, candidate in selection.candidates.items()
            for name, score in candidate.scores.items()
        ],
    )
