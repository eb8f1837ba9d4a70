"""The stable API that a project's scripts call: `run_stage(name)`.

`langcbm init` copies those scripts into each project, so the function and the stage names must not
change between releases. Everything behind them may.
"""

import sys
from collections.abc import Callable
from pathlib import Path

from ruamel.yaml import YAML

from langcbm.errors import LangCBMError, format_list
from langcbm.files import atomic_write
from langcbm.hashing import hash_text
from langcbm.pipeline import paths, stages
from langcbm.project import studies
from langcbm.runtime import apply_data_umask, configure_garbage_collector
from langcbm.serialization import read_params

__all__ = ["run_stage"]

_BASE_MODEL_STAGES = ("train_sft", "train_grpo", "choose_adapter", "describe", "export")


def run_stage(name: str) -> None:
    """Run the stage `name`, such as `prepare` or `studies/table1`, in the working directory.

    Raises:
        LangCBMError: for a problem that the user can fix. If nothing catches it, the process prints
            its message without a traceback and exits with status 1.
    """
    configure_garbage_collector()
    try:
        if name not in _STAGES:
            raise LangCBMError(
                f"There is no stage {name!r}. Stages: {format_list(_STAGES, len(_STAGES))}."
            )
        with apply_data_umask():
            _STAGES[name]()
    except LangCBMError:
        _hide_user_error_tracebacks()
        raise


def _hide_user_error_tracebacks() -> None:
    default_hook = sys.excepthook
    sys.excepthook = lambda error_type, error, traceback: (
        print(f"Error: {error}", file=sys.stderr)
        if isinstance(error, LangCBMError)
        else default_hook(error_type, error, traceback)
    )


def _write_fingerprints() -> None:
    """Write the inputs that DVC cannot see: default settings, installed code and local models."""
    from langcbm.concepts.schema import Schema
    from langcbm.pipeline import fingerprint
    from langcbm.pipeline.repository import require_pulled_data
    from langcbm.pipeline.upgrade import needs_upgrade
    from langcbm.training.settings import ExtractorSettings
    from langcbm.vlm.settings import VlmSettings

    # DVC never skips this stage, whereas it may restore `prepare` from its run cache.
    require_pulled_data(Path())
    if needs_upgrade(Path()):
        print("This release of LangCBM has newer pipeline files. Run `langcbm upgrade`.")
    # Files are replaced, not rewritten: outside `dvc repro` they may be links into DVC's cache.
    with atomic_write(paths.RESOLVED_PARAMS) as temporary_path:
        YAML(pure=True).dump(read_params(), temporary_path)

    base_hashes = fingerprint.hash_local_model(VlmSettings.from_params("vlm").base)
    encoder_hashes = fingerprint.hash_local_model(
        ExtractorSettings.from_params("extractor").encoder
    )
    scripts = {
        script.relative_to(paths.SCRIPTS).with_suffix("").as_posix(): script
        for pattern in ("*.py", "studies/*.py")
        for script in paths.SCRIPTS.glob(pattern)
    }
    # A stage that the user added has only a script.
    for name in (scripts.keys() | _STAGES.keys()) - {"fingerprint"}:
        inputs = []
        if name in scripts:
            inputs.append(fingerprint.compute_script_fingerprint(scripts[name]))
        if name in _STAGES:
            inputs.append(fingerprint.compute_function_fingerprint(_STAGES[name]))
        if name in _BASE_MODEL_STAGES or name.startswith("studies/"):
            inputs += base_hashes
        if name == "distil" or name.startswith("studies/"):
            inputs += encoder_hashes
        if name == "train_sft":
            inputs += fingerprint.list_trained_templates(Schema.load(paths.SCHEMA))
        with atomic_write(paths.FINGERPRINTS / name, sync_parent=False) as temporary_path:
            temporary_path.write_text(hash_text(*inputs))


_STAGES: dict[str, Callable[[], None]] = {
    "fingerprint": _write_fingerprints,
    "prepare": stages.prepare_examples,
    "plan": stages.plan_training,
    "verbalize": stages.verbalize_annotations,
    "validate": stages.validate_data,
    "train_sft": stages.train_sft_adapter,
    "train_grpo": stages.train_grpo_adapter,
    "distil": stages.distil_extractor,
    "choose_adapter": stages.choose_adapter,
    "describe": stages.describe_splits,
    "fit_classifier": stages.fit_label_classifier,
    "export": stages.export_model_directory,
    "evaluate": stages.evaluate_model,
    "register": stages.register_version,
    "score": stages.score_sample,
    "studies/table1": studies.run_table1,
    "studies/table2": studies.run_table2,
    "studies/prompts": studies.run_prompts,
    "studies/figure2": studies.run_figure2,
    "studies/figure3": studies.run_figure3,
    "studies/figure4": studies.run_figure4,
    "studies/figure5": studies.run_figure5,
    "studies/policies": studies.run_policies,
    "studies/rereading": studies.run_rereading,
    "studies/leakage": studies.run_leakage,
    "studies/report": studies.write_report,
}
