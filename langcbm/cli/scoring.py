"""The commands that use a trained model: `score`, `serve`, `bench`, `review` and `export`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import langcbm
from langcbm.cli import exits
from langcbm.errors import UnavailableError, format_list, require_extra

if TYPE_CHECKING:
    from langcbm.deploy.batch.run import JobResult
    from langcbm.vlm.settings import VlmServerSettings


ModelOption = Annotated[
    str, Option(metavar="URI_OR_DIR", help="models:/NAME@champion, models:/NAME/3 or a directory.")
]
VlmUrlOption = Annotated[
    str | None,
    Option(metavar="URL", help="An OpenAI-compatible server that runs this model's VLM."),
]
ResultsArgument = Annotated[
    Path, Argument(metavar="RESULTS", help="The file that `langcbm score` wrote.")
]
ModelOverrideOption = Annotated[
    str | None, Option(metavar="URI_OR_DIR", help="The model that scored, if it has moved.")
]


def score(
    source: Annotated[
        Path,
        Argument(metavar="INPUT", help="A directory of images, one image, or a manifest table."),
    ],
    model: ModelOption,
    output_path: Annotated[
        Path, Option("--out", metavar="FILE", help="The results: .csv, .jsonl or .parquet.")
    ] = Path("results.csv"),
    image_column: Annotated[
        str | None, Option(metavar="NAME", help="The manifest's column of paths.")
    ] = None,
    vlm_url: VlmUrlOption = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler, whose workers will score.")
    ] = None,
    dicom_sr: Annotated[
        Path | None, Option(metavar="DIR", help="Write a Structured Report for each DICOM input.")
    ] = None,
    fhir: Annotated[
        Path | None, Option(metavar="FILE", help="Write FHIR R4 resources, as NDJSON.")
    ] = None,
    max_failures: Annotated[
        float,
        Option(metavar="FRACTION", min=0, max=1, help="Exit with 1 if more inputs fail."),
    ] = 0.1,
    max_foreign: Annotated[
        float,
        Option(metavar="FRACTION", min=0, max=1, help="Exit with 6 if more images are foreign."),
    ] = 0.5,
    allow_empty: Annotated[
        bool,
        Option("--allow-empty", help="Exit with 0 if INPUT, one day's directory, has no images."),
    ] = False,
) -> None:
    """Describe and classify every image. The same command resumes, and adds late files."""
    from langcbm.deploy.batch.job import DiskError, Job
    from langcbm.deploy.batch.listing import check_empty_source
    from langcbm.deploy.batch.run import run_job
    from langcbm.scoring.inputs import NoInputsError

    server = _build_vlm_server_settings(vlm_url)
    try:
        result = run_job(
            Job(source, model, output_path, image_column, server, cluster, dicom_sr, fhir)
        )
    except NoInputsError as error:
        if not allow_empty:
            raise
        check_empty_source(source)
        print(f"Nothing to score. {error}")
        return
    except (UnavailableError, DiskError) as error:
        code = exits.EXIT_DISK_ERROR if isinstance(error, DiskError) else exits.EXIT_UNAVAILABLE
        exits.exit_with_error(
            code, f"{error}\nNo finished row is lost. The same command resumes the job."
        )
    print(result)
    if problems := dict(_find_problems(result, max_failures, max_foreign)):
        exits.exit_with_error(next(iter(problems)), "\n".join(problems.values()))


def _find_problems(
    result: "JobResult", max_failures: float, max_foreign: float
) -> Iterator[tuple[int, str]]:
    """Yield an exit code and a message for each problem of the results. The first code is used."""
    counts = result.record.counts
    if result.unstable_names:
        message = (
            "Inputs were still being written when the job ended: "
            f"{format_list(result.unstable_names)}. "
            "Run the same command once they are complete."
        )
        yield exits.EXIT_UNSTABLE_INPUTS, message
    if counts.failed / counts.inputs > max_failures:
        message = (
            f"{counts.failed} of {counts.inputs} inputs could not be read, which is over "
            f"--max-failures {max_failures:g}. The `reason` column says why."
        )
        yield exits.EXIT_TOO_MANY_FAILURES, message
    image_count = counts.inputs - counts.failed
    if image_count and counts.foreign / image_count > max_foreign:
        message = (
            f"{counts.foreign} of {image_count} images are foreign (unlike the training images), "
            f"which is over --max-foreign {max_foreign:g}. Check that the model suits these "
            "images, and whether the device or its settings have changed."
        )
        yield exits.EXIT_TOO_MANY_OOD, message
    if result.retryable_failures:
        failures = (f"{path} ({reason})" for path, reason in result.retryable_failures.items())
        message = (
            f"{len(result.retryable_failures)} failed for lack of memory or were rejected by the "
            f"VLM server: {format_list(failures, 20)}. The same command tries them again."
        )
        yield exits.EXIT_RETRYABLE_FAILURES, message


def serve(
    model: ModelOption,
    vlm_url: VlmUrlOption = None,
    host: Annotated[
        str, Option(help="Any address but loopback needs a token in LANGCBM_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects any free port.")] = 8080,
    max_body_mb: Annotated[int, Option(min=1, help="The largest upload of images.")] = 100,
    max_queue: Annotated[int, Option(min=1, help="The most images that may wait.")] = 256,
    poll_seconds: Annotated[
        float, Option(min=0.1, help="How often to poll the alias and an unavailable VLM server.")
    ] = 10,
) -> None:
    """Score images and text over HTTP."""
    from langcbm.deploy.server.api import ServerLimits, serve_model

    limits = ServerLimits(max_body_mb * 10**6, max_queue)
    serve_model(model, _build_vlm_server_settings(vlm_url), host, port, limits, poll_seconds)


def bench(
    images: Annotated[Path, Argument(help="A directory of images.")],
    model: ModelOption,
    limit: Annotated[int, Option(min=1, help="How many of the images to use.")] = 128,
) -> None:
    """Time the one-pass readout against `transformers` `generate`."""
    with require_extra("vlm", "The benchmark"):
        from langcbm.deploy.benchmark import compare_readouts
    print(compare_readouts(langcbm.load(model), images, limit))


def review(
    results: ResultsArgument,
    port: Annotated[int, Option(min=0, max=65535, help="0 selects any free port.")] = 8081,
    model: ModelOverrideOption = None,
    images: Annotated[
        Path | None, Option(metavar="DIR", help="The directory of the images, if it has moved.")
    ] = None,
) -> None:
    """Check and correct results in a web browser."""
    from langcbm.review.app import serve_review

    serve_review(results, model, images, port)


def export(
    results: ResultsArgument,
    output_path: Annotated[
        Path,
        Option("--out", metavar="FILE", help="The corrected results: .csv, .jsonl or .parquet."),
    ] = Path("corrected.csv"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
    model: ModelOverrideOption = None,
) -> None:
    """Write the results with the corrections made in `langcbm review`."""
    from langcbm.review.cases import ReviewSession
    from langcbm.review.export import check_export_path, export_results

    check_export_path(results, output_path, overwrite=overwrite)
    session = ReviewSession.open(results, model)
    reviewed_count = export_results(session, output_path)
    row_count = len(session.table)
    summary = f"{output_path} has {row_count:,} rows, of which people reviewed {reviewed_count:,}."
    print(*session.list_warnings(), summary, sep="\n")


def _build_vlm_server_settings(url: str | None) -> "VlmServerSettings | None":
    from langcbm.vlm.settings import VlmServerSettings

    return VlmServerSettings(url=url) if url else None
