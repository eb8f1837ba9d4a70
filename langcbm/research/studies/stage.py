"""Run one study on the project in the working directory, and record its result."""

import os
from collections.abc import Callable

from langcbm.pipeline import paths
from langcbm.pipeline.tracking.runs import open_run
from langcbm.research.studies.project import StudyProject
from langcbm.research.studies.results import PromptSelectionResult, StudyResult, summarize_study
from langcbm.scoring.registry.store import open_store


def run_study(name: str, study: Callable[[StudyProject], StudyResult]) -> None:
    """Run `study`, write its result to `<name>.json`, and log it to MLflow."""
    # Given several GPUs, the trainer would multiply the batch size by their number.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    project = StudyProject.open()
    result = study(project)
    result.write_json(result_path := paths.STUDIES / f"{name}.json")

    metrics = {}
    for key, mean_std in summarize_study(result).items():
        deviation = "" if mean_std.deviation is None else f" ± {mean_std.deviation:.4f}"
        print(f"{key}: {mean_std.mean:.4f}{deviation}")
        metrics[key := key.replace("/", ".")] = mean_std.mean
        if mean_std.deviation is not None:
            metrics[f"{key}.deviation"] = mean_std.deviation
    if isinstance(result, PromptSelectionResult):
        print(f"The best prompt is {result.chosen!r}. To use it, set `vlm.prompt`.")

    params = {**project.params, "setup": result.setup.model_dump()}
    with open_store(create=True) as store, open_run(store, project.name, name, params) as run:
        run.log_metrics(0, metrics)
        store.client.log_artifact(run.id, str(result_path))
    print(f"Wrote {result_path}.")
