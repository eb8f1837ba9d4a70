"""Publishing the model card as a version's description in the MLflow UI and as a run artifact."""

from collections.abc import Mapping

from mlflow.entities.model_registry import ModelVersion

from langcbm.evaluation.card.compose import build_model_card
from langcbm.evaluation.card.data import CARD_DATA_FILENAME, ModelCardData
from langcbm.evaluation.card.document import escape_markdown, render_card_html, render_card_markdown
from langcbm.evaluation.card.subgroups import CardSettings
from langcbm.evaluation.comparison import COMPARISON_FILENAME, ChampionComparison
from langcbm.evaluation.report import AdapterSelection, EvaluationReport
from langcbm.pipeline import paths
from langcbm.pipeline.tracking.promotion import format_promote_command
from langcbm.pipeline.tracking.runs import (
    EVALUATION_ARTIFACT_PATH,
    MlflowRun,
    get_run,
    read_evaluation_artifact,
)
from langcbm.pipeline.tracking.ui import TRAINING_VIEW_QUERY, get_run_route
from langcbm.scoring.bundle import Manifest
from langcbm.scoring.registry.store import MlflowStore
from langcbm.scoring.registry.versions import CHAMPION_ALIAS, format_version

CHECKS_ARTIFACT_PATH = "checks"
"""The directory of the data checks report among the artifacts of a version's run."""

_CARD_FILENAME = "card.html"
# MLflow's column holds 5,000 characters. SQLite ignores that limit; a server may enforce it.
_MAX_SERVER_DESCRIPTION_LENGTH = 5_000
_MAX_SQLITE_DESCRIPTION_LENGTH = 100_000


def publish_model_card(
    store: MlflowStore,
    version: ModelVersion,
    manifest: Manifest,
    selection: AdapterSelection,
    component_tags: Mapping[str, str],
) -> None:
    """Write the card from the current settings and evaluation, and the stored gate result."""
    run, plot_directory = get_run(store, str(version.run_id)), paths.EVALUATION / "plots"
    card = build_model_card(
        format_version(f"{version.name}/{version.version}", manifest.content_hash),
        manifest,
        CardSettings.from_params("card"),
        EvaluationReport.read_json(paths.EVALUATION / "figures.json"),
        ModelCardData.read_json(paths.EVALUATION / CARD_DATA_FILENAME),
        read_evaluation_artifact(store, version, COMPARISON_FILENAME, ChampionComparison),
        selection,
    )
    run.log_text(render_card_html(card, plot_directory), _CARD_FILENAME)
    run.log_file(paths.EVALUATION / CARD_DATA_FILENAME, EVALUATION_ARTIFACT_PATH)
    for plot in plot_directory.iterdir():
        run.log_file(plot, f"{EVALUATION_ARTIFACT_PATH}/plots")

    links = _format_links(run, selection, component_tags)
    description = render_card_markdown(
        card,
        f"{links}\n\n{_format_promotion(version, manifest)}",
        lambda file: _get_artifact_url(run, f"{EVALUATION_ARTIFACT_PATH}/plots/{file}"),
        _prepend_summary(version.description or "", manifest),
        _MAX_SQLITE_DESCRIPTION_LENGTH if store.artifact_root else _MAX_SERVER_DESCRIPTION_LENGTH,
    )
    if description != version.description:
        store.client.update_model_version(version.name, version.version, description)


def _prepend_summary(description: str, manifest: Manifest) -> str:
    """Prepend the gate result, unless a user's notes come first: the list shows only the start."""
    if description and not description.startswith("<!--"):
        return description
    gate_result = "Failed" if manifest.gate_failures else "Passed"
    return f"{gate_result} · {manifest.content_hash[:12]} (content hash)\n\n{description}"


def _format_links(
    run: MlflowRun, selection: AdapterSelection, component_tags: Mapping[str, str]
) -> str:
    """Return Markdown links to the full card, the data checks and each adapter's loss curves."""
    artifacts_route = f"{get_run_route(run.store, run.id)}/artifacts"
    training_runs = {
        f"{method.upper()} loss curves": component_tags[f"{method}_adapter_run"]
        for method in selection.candidates
    } or {"loss curves": component_tags["adapter_run"]}
    curve_links = ", the ".join(
        f"[{label}]({get_run_route(run.store, run_id)}/model-metrics{TRAINING_VIEW_QUERY})"
        for label, run_id in training_runs.items()
    )
    checks_route = f"{artifacts_route}/{CHECKS_ARTIFACT_PATH}/report.html"
    return (
        f"[Open the full card]({artifacts_route}/{_CARD_FILENAME}{TRAINING_VIEW_QUERY}), or "
        f"[download it]({_get_artifact_url(run, _CARD_FILENAME)}) as one file. "
        f"See also the {curve_links} and "
        f"the [data checks]({checks_route}{TRAINING_VIEW_QUERY})."
    )


def _format_promotion(version: ModelVersion, manifest: Manifest) -> str:
    if manifest.gate_failures:
        return "This version cannot be promoted."
    command = escape_markdown(format_promote_command(version.name, version.version))
    return (
        f"**To promote this version**, run <code>{command}</code>, or add the alias "
        f"`{CHAMPION_ALIAS}` beside **Aliases** above. The **Promote model** button only copies it."
    )


def _get_artifact_url(run: MlflowRun, artifact_path: str) -> str:
    """Return a relative URL, which is valid under any host, port or prefix."""
    return f"get-artifact?run_uuid={run.id}&path={artifact_path}"
