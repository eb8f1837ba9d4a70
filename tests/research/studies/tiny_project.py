"""A project on the tiny model, as `dvc repro validate` would leave it."""

import shutil
from dataclasses import replace

from langcbm.data.examples import write_examples
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.pipeline import paths
from langcbm.pipeline.params_file import merge_params
from tests.tiny import IMAGE_SIZE, PROMPT, SCHEMA_FILE


def build_tiny_settings(base):
    return {
        "name": "shapes",
        "vlm": {"base": str(base), "prompt": PROMPT},
        "image": {"size": IMAGE_SIZE},
        "targets": {"epochs": 4},
        "sft": {
            "learning_rate": 0.01,
            "language_learning_rate": 0.01,
            "description_share": 0,
            "tower_first": False,
            "evaluations": 1,
            "validation_images": 16,
        },
        "grpo": {"reward": "match", "max_images": 8, "batch_size": 4, "learning_rate": 0.001},
        "extractor": {"kind": "matching"},
        "studies": {
            "images": {"train": 64, "validation": 32, "test": None},
            "generate_images": {"train": 16, "validation": 8, "test": 8},
            "models": ["sft"],
        },
    }


def create_project(directory, base, examples):
    params = merge_params([PACKAGE_DATA_DIRECTORY / paths.PARAMS], build_tiny_settings(base))
    (directory / paths.PARAMS).write_text(params)
    shutil.copyfile(PACKAGE_DATA_DIRECTORY / "dvc.yaml", directory / "dvc.yaml")
    shutil.copyfile(SCHEMA_FILE, directory / paths.SCHEMA)
    write_examples(examples, directory / paths.EXAMPLES)
    (directory / paths.CHECKS).mkdir()
    (directory / paths.CHECKS / "passed").write_text("passed\n")
    return directory


def override_settings(project, **sections):
    """Return the same project and cache, with `sections` merged into its settings."""
    params = {name: {**project.params[name], **overrides} for name, overrides in sections.items()}
    return replace(project, params={**project.params, **params})


def snapshot_cache(project):
    """Return the cache's entries by namespace, with receipt mtimes that reveal a rebuild."""
    entries = {}
    for receipt in project.cache.root.rglob("receipt.json"):
        namespace = receipt.relative_to(project.cache.root).parts[0]
        entries.setdefault(namespace, set()).add((receipt.parent, receipt.stat().st_mtime_ns))
    return entries
