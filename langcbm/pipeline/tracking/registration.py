"""The `register` stage: one model version for each content hash and gate result.

It also applies the part of the quality gate that needs the registry: the candidate must be no worse
than the champion.
"""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow.entities.model_registry import ModelVersion

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example, filter_by_split, read_examples
from langcbm.errors import LangCBMError, UnavailableError, format_list
from langcbm.evaluation.comparison import (
    COMPARISON_FILENAME,
    VALIDATION_SNAPSHOT_FILENAME,
    ChampionComparison,
    StoredPrediction,
    ValidationSnapshot,
    compare_predictions,
    get_pixel_hash_prefix,
)
from langcbm.evaluation.report import AdapterSelection
from langcbm.pipeline import paths
from langcbm.pipeline.tracking.pyfunc import save_pyfunc
from langcbm.pipeline.tracking.runs import (
    EVALUATION_ARTIFACT_PATH,
    MlflowRun,
    ensure_registered_model,
    find_run,
    find_versions,
    get_git_tags,
    open_run,
    read_evaluation_artifact,
)
from langcbm.pipeline.tracking.training_runs import build_component_tags
from langcbm.pipeline.tracking.ui import format_version_link
from langcbm.pipeline.tracking.version_page import CHECKS_ARTIFACT_PATH, publish_model_card
from langcbm.scoring.bundle import MANIFEST_FILENAME, Bundle, Manifest, Release, read_manifest
from langcbm.scoring.gate import GateSettings, find_champion_failures
from langcbm.scoring.model import Model
from langcbm.scoring.registry.download import (
    download_artifact,
    get_model_directory_uri,
    open_model_version,
)
from langcbm.scoring.registry.store import MlflowStore, open_store
from langcbm.scoring.registry.versions import (
    CANDIDATE_ALIAS,
    CHAMPION_ALIAS,
    CONTENT_HASH_TAG,
    find_version_by_alias,
    format_version,
)
from langcbm.serialization import STUDY_SECTIONS, StrictModel, read_params

REGISTER_RETRY_TIMEOUT_SECONDS = 600
REGISTER_RETRY_INTERVAL_SECONDS = 10


class RegistrationResult(StrictModel):
    """The content of `outputs/registered.json`."""

    name: str
    version: int
    content_hash: str
    gate_failures: tuple[str, ...]

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.version}"


def register_model(name: str, gate: GateSettings) -> RegistrationResult:
    """Register the outputs of the project in the working directory, unless the store has them.

    Whether the version is new or not, its card is written, and if it passed the gate it becomes
    `candidate`. Prints the version's content hash and the URL of its page.

    Raises:
        UnavailableError: if an outage of the store lasts `REGISTER_RETRY_TIMEOUT_SECONDS`.
    """
    deadline = time.monotonic() + REGISTER_RETRY_TIMEOUT_SECONDS
    while True:
        try:
            return _register_once(name, gate)
        except UnavailableError as error:
            if time.monotonic() >= deadline:
                raise
            print(
                f"{error} Retrying in {REGISTER_RETRY_INTERVAL_SECONDS} seconds.", file=sys.stderr
            )
            time.sleep(REGISTER_RETRY_INTERVAL_SECONDS)


def _register_once(name: str, gate: GateSettings) -> RegistrationResult:
    """Idempotent, so it can be repeated after a failure at any point."""
    # A run's parameters are immutable, and `card` may change without a new version.
    excluded_sections = {"card", *STUDY_SECTIONS}
    params = {key: value for key, value in read_params().items() if key not in excluded_sections}
    selection = AdapterSelection.read_json(paths.ADAPTER_SELECTION)
    content_hash = read_manifest(paths.MODEL).content_hash
    with open_store(create=True) as store:
        ensure_registered_model(store, name)
        component_tags = build_component_tags(store, name, params, selection)
        versions_with_same_hash = list(find_versions(store, name, content_hash))
        reused_version = next(
            (v for v in versions_with_same_hash if _is_gate_result_valid(store, v, gate)), None
        )
        version = reused_version or _add_version(store, name, gate, params, component_tags)
        # A component that was deleted and registered again has a new version number.
        for key, value in component_tags.items() - version.tags.items():
            store.client.set_model_version_tag(name, version.version, key, value)
        if selection.candidates:
            _log_adapter_selection(store, version, selection, component_tags["grpo_adapter_run"])
        manifest = _read_version_manifest(store, version)
        publish_model_card(store, version, manifest, selection, component_tags)
        if not (failures := manifest.gate_failures):
            store.client.set_registered_model_alias(name, CANDIDATE_ALIAS, version.version)
        label = format_version(f"{name}/{version.version}", content_hash)
        if reused_version:
            print(
                f"{label} is already registered. {_describe_gate_result(store, version, manifest)}"
            )
        else:
            print(f"Registered {label}.")
            if versions_with_same_hash:
                print(
                    f"It was judged again with gate.champion_margin={gate.champion_margin:g}. "
                    f"Version {versions_with_same_hash[-1].version} has the same content, "
                    "and keeps its earlier verdict."
                )
        print(format_version_link(store, name, int(version.version)))
    return RegistrationResult(
        name=name, version=int(version.version), content_hash=content_hash, gate_failures=failures
    )


def _is_gate_result_valid(store: MlflowStore, version: ModelVersion, gate: GateSettings) -> bool:
    """Return whether the version's stored comparison gives the same result under `gate`.

    The minimum thresholds need no check: they are part of the content hash.
    """
    release = _read_version_manifest(store, version).release
    comparison = read_evaluation_artifact(store, version, COMPARISON_FILENAME, ChampionComparison)
    if release is None or comparison is None or release.champion_margin == gate.champion_margin:
        return True
    champion = find_version_by_alias(store, version.name, CHAMPION_ALIAS)
    if champion and int(champion.version) == int(version.version) and not release.gate_failures:
        return True  # a new version would only be compared with its own content
    paired = comparison.paired
    return find_champion_failures(paired.ours, paired.theirs, gate) == release.gate_failures


def _describe_gate_result(store: MlflowStore, version: ModelVersion, manifest: Manifest) -> str:
    """Describe when, and against which champion, an existing version was gated."""
    date = datetime.fromtimestamp(version.creation_timestamp / 1000, UTC).date()
    comparison = read_evaluation_artifact(store, version, COMPARISON_FILENAME, ChampionComparison)
    basis = f"against version {comparison.champion}" if comparison else "with no champion"
    if comparison and manifest.release and manifest.release.champion_margin is not None:
        basis += f" with gate.champion_margin={manifest.release.champion_margin:g}"
    description = f"It keeps its verdict of {date}, reached {basis}."
    champion = find_version_by_alias(store, version.name, CHAMPION_ALIAS)
    compared_versions = {int(version.version), comparison.champion if comparison else None}
    if (int(champion.version) if champion else None) not in compared_versions:
        description += (
            " The champion has changed since. To judge it again, delete the version in the "
            "MLflow UI and run `dvc repro`."
        )
    return description


def _add_version(
    store: MlflowStore,
    name: str,
    gate: GateSettings,
    params: Mapping[str, object],
    component_tags: Mapping[str, str],
) -> ModelVersion:
    bundle = Bundle.open(paths.MODEL)
    manifest = bundle.manifest
    comparison = _compare_with_champion(store, name, bundle.schema)
    paired = comparison.paired if comparison else None
    champion_failures = find_champion_failures(paired.ours, paired.theirs, gate) if paired else ()
    release = Release(
        name=name,
        content_hash=manifest.content_hash,
        gate_failures=champion_failures,
        champion_margin=gate.champion_margin,
    )
    failures = manifest.gate_failures + champion_failures
    tags = {
        "gate": "failed" if failures else "passed",
        **({"gate_failures": " ".join(failures)} if failures else {}),
        CONTENT_HASH_TAG: manifest.content_hash,
        "data_hash": manifest.data_hash,
        **get_git_tags(),
        **component_tags,
    }
    with open_run(store, name, "model", params) as run, TemporaryDirectory() as temporary_directory:
        for key, value in tags.items():
            store.client.set_tag(run.id, key, value)
        _log_evaluation(run, comparison)
        save_pyfunc(bundle, release, Path(temporary_directory))
        run.log_directory(Path(temporary_directory), "model")
    # This single call comes last, so that a kill leaves either a complete version or none.
    return store.client.create_model_version(name, f"{run.artifact_uri}/model", run.id, tags)


def _compare_with_champion(
    store: MlflowStore, name: str, schema: Schema
) -> ChampionComparison | None:
    """Compare the candidate with the champion, on validation images that neither trained on.

    Return None if there is no champion, or if it failed the gate itself and so cannot score.
    """
    version = find_version_by_alias(store, name, CHAMPION_ALIAS)
    try:
        if version is None or _read_version_manifest(store, version).gate_failures:
            return None
        return _compare_on_unseen_images(store, version, schema)
    except LangCBMError as error:
        raise LangCBMError(
            f"Cannot compare with the champion. {str(error).rstrip('.')}. "
            f"Fix that, or move or remove the alias `{CHAMPION_ALIAS}`."
        ) from error


def _compare_on_unseen_images(
    store: MlflowStore, version: ModelVersion, schema: Schema
) -> ChampionComparison:
    examples = read_examples(paths.EXAMPLES, include_unlabelled=True)
    validation = filter_by_split(examples, "validation")
    snapshot = read_evaluation_artifact(
        store, version, VALIDATION_SNAPSHOT_FILENAME, ValidationSnapshot
    )
    unseen_examples = snapshot.filter_unseen_examples(examples) if snapshot else validation
    if not unseen_examples:
        raise LangCBMError("It trained on the image or patient of every validation image.")
    champion_by_hash = snapshot.answers.copy() if snapshot else {}
    if new_examples := [
        example
        for example in unseen_examples
        if get_pixel_hash_prefix(example) not in champion_by_hash
    ]:
        champion_by_hash |= _predict_with_version(store, version, new_examples)
    candidate_by_hash = ValidationSnapshot.read_json(
        paths.EVALUATION / VALIDATION_SNAPSHOT_FILENAME
    ).answers
    candidate_predictions, champion_predictions = (
        [stored[get_pixel_hash_prefix(example)].to_prediction() for example in unseen_examples]
        for stored in (candidate_by_hash, champion_by_hash)
    )
    return ChampionComparison(
        champion=int(version.version),
        left_out=len(validation) - len(unseen_examples) if snapshot else None,
        paired=compare_predictions(
            schema, unseen_examples, candidate_predictions, champion_predictions
        ),
    )


def _predict_with_version(
    store: MlflowStore, version: ModelVersion, examples: Sequence[Example]
) -> dict[str, StoredPrediction]:
    print(f"Running the champion on {len(examples):,} validation images that are new to it.")
    predictions = Model(open_model_version(store, version)).predict([e.image for e in examples])
    pairs = list(zip(examples, predictions, strict=True))
    # These would count as errors of the champion, and make the gate easier to pass.
    if unreadable_images := [e.image for e, prediction in pairs if prediction.status == "failed"]:
        raise LangCBMError(
            f"These validation images cannot be read: {format_list(unreadable_images)}."
        )
    return {
        get_pixel_hash_prefix(example): StoredPrediction.from_prediction(prediction)
        for example, prediction in pairs
    }


def _log_adapter_selection(
    store: MlflowStore, version: ModelVersion, selection: AdapterSelection, grpo_run_id: str
) -> None:
    """Also needed for a reused version: if GRPO is worse, the model may equal an SFT-only one."""
    for run_id in (grpo_run_id, str(version.run_id)):
        if run := find_run(store, run_id):
            logged = store.client.get_run(run_id).data.metrics
            run.log_metrics(0, dict(selection.to_metrics().items() - logged.items()))


def _log_evaluation(run: MlflowRun, comparison: ChampionComparison | None) -> None:
    run.log_metrics(0, json.loads((paths.EVALUATION / "metrics.json").read_bytes()))
    run.log_directory(paths.EVALUATION, EVALUATION_ARTIFACT_PATH)
    if comparison:
        run.log_text(
            comparison.model_dump_json(), f"{EVALUATION_ARTIFACT_PATH}/{COMPARISON_FILENAME}"
        )
    run.log_file(paths.CHECKS / "report.html", CHECKS_ARTIFACT_PATH)
    run.log_file(paths.PARAMS)


def _read_version_manifest(store: MlflowStore, version: ModelVersion) -> Manifest:
    """Read the version's `model.json` without downloading its weights."""
    uri = f"{get_model_directory_uri(store, version)}/{MANIFEST_FILENAME}"
    with TemporaryDirectory() as temporary_directory:
        return read_manifest(download_artifact(store, uri, temporary_directory).parent)
