"""The commands that create and maintain a training project and its registered versions."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from langcbm.errors import require_extra


def init(
    directory: Annotated[Path, Argument(metavar="DIR")],
    preset: Annotated[str | None, Option(help="lines, wbcatt, cub, awa2, isic or derm7pt.")] = None,
    data: Annotated[
        Path | None, Option(help="The preset's download, or the table's images.")
    ] = None,
    table: Annotated[Path | None, Option(help="Your CSV, TSV or xlsx table.")] = None,
    concepts: Annotated[
        Path | None, Option(help="For isic, your table of concepts. For awa2, a list to keep.")
    ] = None,
    recipe: Annotated[str, Option(help="cpu, or paper for the paper's GPU settings.")] = "cpu",
    name: Annotated[str | None, Option(help="The model's name in the registry.")] = None,
    image_column: Annotated[str | None, Option(help="If the table leaves it unclear.")] = None,
    label_column: Annotated[str | None, Option(help="If the table leaves it unclear.")] = None,
) -> None:
    """Create a project that `dvc repro` trains."""
    with require_extra("train", "Creating a project"):
        from langcbm.pipeline.init import init_project
    lines = init_project(
        directory,
        preset=preset,
        data=data,
        table=table,
        concepts=concepts,
        recipe=recipe,
        name=name,
        image_column=image_column,
        label_column=label_column,
    )
    print(*lines, sep="\n")


def upgrade(directory: Annotated[Path, Argument(metavar="[DIR]")] = Path()) -> None:
    """Update a project's scripts, dvc.yaml files and settings to this release."""
    with require_extra("train", "Upgrading a project"):
        import dvc  # noqa: F401  (imported again only after the files have been written)

        from langcbm.pipeline.upgrade import upgrade_project
    print(*upgrade_project(directory), sep="\n")


def ui(
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 5000,
) -> None:
    """Start the MLflow UI for this project, on loopback and behind a token."""
    with require_extra("registry", "The MLflow UI"):
        from langcbm.pipeline.tracking.ui import serve_ui
    serve_ui(port)


def promote(name: str, version: int) -> None:
    """Make a version the champion."""
    with require_extra("registry", "Promoting a version"):
        from langcbm.pipeline.tracking import promotion
    print(promotion.promote_version(name, version))


def pull(
    uri: str,
    directory: Annotated[Path, Argument(metavar="DIR")],
    server_weights: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also write the merged VLM, for a server such as vLLM."),
    ] = None,
) -> None:
    """Copy a version into a directory that scores with no registry and no network."""
    with require_extra("registry", "Pulling a version"):
        from langcbm.scoring.registry import download
        from langcbm.scoring.registry.versions import format_version
    from langcbm.bottleneck.extractor import read_judge_settings

    manifest = download.pull_model(uri, directory, server_weights)
    print(f"Pulled {format_version(manifest.version, manifest.content_hash)} into {directory}.")
    if server_weights:
        print(f"Its VLM, for a server, is in {server_weights}.")
    if (judge := read_judge_settings(directory)) and judge.url:
        print(
            f"It needs the network for its judge: sentences of its descriptions that match no "
            f"concept will be sent to {judge.url}."
        )
    if manifest.gate_failures:
        print("It failed its quality gate, so it will not score.", *manifest.gate_failures)


def learn(
    results: Annotated[Path, Argument(metavar="RESULTS", help="A results file that was reviewed.")],
    project: Annotated[Path, Option(metavar="DIR", help="The project to add to.")] = Path(),
    images: Annotated[
        Path | None, Option(metavar="DIR", help="The scored directory, if it has moved.")
    ] = None,
    patients: Annotated[
        Path | None, Option(metavar="TABLE", help="With the columns `path` and `patient`.")
    ] = None,
    dicom_patients: Annotated[
        bool, Option("--dicom-patients", help="The project's patient ids are DICOM PatientIDs.")
    ] = False,
) -> None:
    """Add what reviewers confirmed to a project's training data."""
    with require_extra("train", "Adding to a project"):
        from langcbm.pipeline.learn import import_reviewed_cases
    summary = import_reviewed_cases(
        results, project, images=images, patients=patients, dicom_patients=dicom_patients
    )
    print(*summary.format_lines(), sep="\n")


def convert(
    source: Annotated[str, Argument(metavar="SOURCE", help="A Hugging Face name or a directory.")],
    directory: Annotated[Path, Argument(metavar="DIR")],
    revision: Annotated[str, Option(help="Of a Hugging Face name.")] = "main",
) -> None:
    """Convert LLaVA-Med into a base model that can be trained."""
    with require_extra("train", "Converting a checkpoint"):
        import sentencepiece  # noqa: F401  (transformers does not report it as missing)

        from langcbm.vlm.architectures.llava_conversion import convert_checkpoint
        from langcbm.vlm.settings import resolve_model_directory
    size = convert_checkpoint(
        resolve_model_directory(source, revision, "SOURCE", "--revision"), directory
    )
    print(
        f"Converted. In params.yaml, set vlm.base to {directory.resolve()} "
        f"and image.size to {size}."
    )
