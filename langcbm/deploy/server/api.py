"""The HTTP API of `langcbm serve`: its request and response bodies, and its routes.

`/v1/predict` scores image files. `/v1/classify` and `/v1/intervene` need no VLM, so they never wait
for one. The other routes report the schema, health and metrics.
"""

import asyncio
import sys
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar, cast

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import ConfigDict, Field, StrictBool, model_validator
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from langcbm.concepts.schema import Group, Schema
from langcbm.deploy.server.app import create_app
from langcbm.deploy.server.auth import AccessPolicy
from langcbm.deploy.server.batching import BatchingQueue, QueueFullError
from langcbm.deploy.server.listener import (
    bind_socket,
    configure_server_logging,
    get_socket_url,
    run_server,
)
from langcbm.deploy.server.metrics import ServerMetrics
from langcbm.deploy.server.reloader import ModelReloader
from langcbm.deploy.server.responses import build_error_response, create_vlm_unavailable_error
from langcbm.errors import LangCBMError
from langcbm.prediction import Prediction
from langcbm.scoring.model import Model
from langcbm.serialization import StrictModel
from langcbm.vlm.settings import VlmServerSettings

PREDICT_PATH = "/v1/predict"
MAX_IMAGES_PER_REQUEST = 64
MAX_DESCRIPTIONS = 1000
MAX_STRING_LENGTH = 50_000
MAX_JSON_VALUES = 20_000
T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class PredictionResponse(Prediction):
    """A prediction, and the version that gave it."""

    model_version: str
    model_hash: str | None = None
    """Always set in a response. An older client may omit it from an intervention."""
    # No default: a client that dropped this key would otherwise release a withheld label.
    foreign: bool = field()

    @classmethod
    def from_prediction(cls, prediction: Prediction, model: Model) -> Self:
        content = {part.name: getattr(prediction, part.name) for part in fields(Prediction)}
        return cls(**content, model_version=model.version, model_hash=model.content_hash)


@dataclass(frozen=True)
class PredictionListResponse:
    """One for each input, in order."""

    predictions: list[PredictionResponse]

    @classmethod
    def from_predictions(cls, predictions: Iterable[Prediction], model: Model) -> Self:
        return cls(
            [PredictionResponse.from_prediction(prediction, model) for prediction in predictions]
        )


class _RequestBody(StrictModel):
    model_config = ConfigDict(str_max_length=MAX_STRING_LENGTH, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_value_count(cls, body: object) -> object:
        """pydantic reports each invalid value, which for millions of them takes gigabytes."""
        values = [body]
        for value in values:  # breadth first: the list grows during the loop
            if isinstance(value, dict | list):
                values += value.values() if isinstance(value, dict) else value
            if len(values) > MAX_JSON_VALUES:
                raise HTTPException(413, f"The JSON holds over {MAX_JSON_VALUES:,} values.")
        return body


class ClassifyRequest(_RequestBody):
    descriptions: list[str] = Field(min_length=1, max_length=MAX_DESCRIPTIONS)


class InterventionRequest(_RequestBody):
    prediction: PredictionResponse
    corrections: dict[str, str | list[str]] = Field(default_factory=dict)
    override_foreign: StrictBool = False


@dataclass(frozen=True)
class GroupResponse:
    kind: str
    values: list[str]
    sentences: list[str]
    """One for each value, then an any-of group's sentence for none."""

    @classmethod
    def from_group(cls, name: str, group: Group) -> "GroupResponse":
        sentences = [concept.sentence for concept in group.build_concepts(name)]
        return cls(group.kind, list(group.values), sentences)


@dataclass(frozen=True)
class SchemaResponse:
    model_version: str
    model_hash: str
    readout: str
    groups: dict[str, GroupResponse]


@dataclass(frozen=True)
class ServerLimits:
    max_body_bytes: int
    max_queued_images: int


def serve_model(
    uri: str,
    vlm: VlmServerSettings | None,
    host: str,
    port: int,
    limits: ServerLimits,
    poll_seconds: float,
) -> None:
    """Serve `uri`. The address is checked first, since the model takes seconds to load."""
    access, metrics = AccessPolicy.from_host(host), ServerMetrics()
    with bind_socket(host, port) as listener:
        configure_server_logging()
        reloader = ModelReloader(uri, vlm, metrics)
        print(f"Serving {reloader.model.version} at {get_socket_url(listener)}", flush=True)
        with reloader.poll_in_background(poll_seconds):
            run_server(create_scoring_app(reloader, access, limits, metrics), listener)


def create_scoring_app(
    reloader: ModelReloader, access: AccessPolicy, limits: ServerLimits, metrics: ServerMetrics
) -> FastAPI:
    queue = BatchingQueue(limits.max_queued_images, metrics)
    routers = [
        create_predict_router(reloader, queue, metrics),
        create_text_router(reloader),
        create_status_router(reloader, metrics),
    ]
    app = create_app(routers, access, metrics, {PREDICT_PATH: limits.max_body_bytes})

    @app.exception_handler(QueueFullError)
    async def handle_full_queue(_: Request, error: QueueFullError) -> Response:
        return build_error_response(429, str(error), {"Retry-After": "1"})

    return app


class _InMemoryMultiPartParser(MultiPartParser):
    spool_max_size = sys.maxsize  # a patient's image is never written to a temporary file


def create_predict_router(
    reloader: ModelReloader, queue: BatchingQueue, metrics: ServerMetrics
) -> APIRouter:
    router = APIRouter(lifespan=lambda _: queue.run_worker())

    @router.post(PREDICT_PATH)
    async def predict(request: Request) -> PredictionListResponse:
        """The body is one image file, or `multipart/form-data` with a file for each image."""
        queue.check_capacity(1)
        files = await _read_files(request, min(MAX_IMAGES_PER_REQUEST, queue.capacity))
        if (model := reloader.ready_model) is None:
            raise create_vlm_unavailable_error()
        try:
            predictions = await _run_while_connected(request, queue.predict(model, files))
        except LangCBMError:  # not returned, since the VLM server's response may quote the image
            reloader.mark_vlm_unavailable(model)
            raise create_vlm_unavailable_error() from None
        for prediction in predictions:
            metrics.image_counter.labels(model.version, prediction.status).inc()
        return PredictionListResponse.from_predictions(predictions, model)

    return router


async def _read_files(request: Request, max_file_count: int) -> list[bytes]:
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        files = await _read_form_files(request, max_file_count)
    else:
        files = [body] if (body := await request.body()) else []
    if not files:
        raise HTTPException(422, "Send an image file as the body, or several as a form.")
    return files


async def _read_form_files(request: Request, max_file_count: int) -> list[bytes]:
    parser = _InMemoryMultiPartParser(
        request.headers, request.stream(), max_files=max_file_count, max_fields=0
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        if error.message.startswith("Too many files"):
            raise HTTPException(413, f"A request may hold {max_file_count} images.") from None
        detail = "The form must be whole and hold only files, as `curl -F image=@cell.jpg` sends."
        raise HTTPException(422, detail) from None
    files = [await cast(UploadFile, part).read() for _, part in form.multi_items()]
    await form.close()
    return files


async def _run_while_connected(request: Request, coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine`, and cancel it on a disconnect, the only message that follows the body."""
    task, disconnect = asyncio.create_task(coroutine), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


def create_text_router(reloader: ModelReloader) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/classify")
    def classify(body: ClassifyRequest) -> PredictionListResponse:
        """A prediction for each description."""
        model = reloader.model
        return PredictionListResponse.from_predictions(model.classify(body.descriptions), model)

    @router.post("/v1/intervene")
    def intervene(body: InterventionRequest) -> PredictionResponse:
        """An earlier prediction, with some groups set by a person."""
        model, prediction = reloader.model, body.prediction
        if prediction.model_version != model.version:
            detail = f"Another version gave this prediction. Ask {model.version} for one first."
            raise HTTPException(409, detail)
        if prediction.model_hash not in (None, model.content_hash):
            raise HTTPException(
                409,
                f"Another model named {model.version} gave this prediction: its `model_hash` is "
                f"not {model.content_hash}. Score the image again first.",
            )
        if not body.corrections and not (prediction.foreign and body.override_foreign):
            raise LangCBMError("`corrections` must set at least one group.")
        corrected = model.intervene(
            _validate_prediction(prediction, model.schema),
            body.corrections,
            override_foreign=body.override_foreign,
        )
        return PredictionResponse.from_prediction(corrected, model)

    return router


def _validate_prediction(prediction: PredictionResponse, schema: Schema) -> PredictionResponse:
    """Validate a prediction from a client, since `Model.intervene` trusts its argument."""
    for name, probabilities in prediction.probabilities.items():
        is_known = (
            name in schema.groups and probabilities.keys() == schema.groups[name].values.keys()
        )
        if not is_known or not all(0 <= probability <= 1 for probability in probabilities.values()):
            raise LangCBMError(f"The probabilities of {name!r} are not as the model gave them.")
    concepts = {
        name: schema.parse_value(name, value) for name, value in prediction.concepts.items()
    }
    return replace(prediction, concepts=concepts)


def create_status_router(reloader: ModelReloader, metrics: ServerMetrics) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/schema")
    async def schema() -> SchemaResponse:
        """The version in use, and the concepts that it knows."""
        model = reloader.model
        groups = {
            name: GroupResponse.from_group(name, group)
            for name, group in model.schema.groups.items()
        }
        return SchemaResponse(model.version, model.content_hash, model.readout_name, groups)

    @router.get("/health")
    async def health() -> dict[str, str]:
        """The process answers."""
        return {"status": "alive"}

    @router.get("/ready")
    async def ready() -> dict[str, str]:
        """Images can be scored."""
        if reloader.ready_model is None:
            raise create_vlm_unavailable_error()
        return {"status": "ready"}

    @router.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
