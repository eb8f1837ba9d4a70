"""The web application of `langcbm review`: its entry point, static files and HTTP API.

The fields of the request and response classes are JSON keys that `static/` uses.
"""

import gc
import logging
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, FastAPI, HTTPException
from fastapi.responses import FileResponse, Response
from pydantic import ConfigDict, Field, StrictBool

from langcbm.bottleneck.extractor import read_judge_settings
from langcbm.deploy.server.app import create_app
from langcbm.deploy.server.auth import AccessPolicy
from langcbm.deploy.server.listener import (
    bind_socket,
    configure_server_logging,
    get_socket_url,
    run_server,
)
from langcbm.deploy.server.metrics import ServerMetrics
from langcbm.errors import LangCBMError
from langcbm.images.source import UnreadableImageError
from langcbm.review.cases import (
    ReviewSession,
    StaleStateError,
    UnknownCaseError,
    open_scored_file,
    render_png,
)
from langcbm.review.corrections import CONCEPT_FIELD_PREFIX
from langcbm.review.edits import (
    CaseEditor,
    ConfirmationRequiredError,
    ParsedCorrection,
    parse_correction_text,
)
from langcbm.review.export import export_results
from langcbm.review.queue import QueuePage, QueueQuery, ReviewerName, ReviewQueue
from langcbm.review.table import get_file_signature
from langcbm.review.views import CaseView, GroupView, RereadResponse, SetupResponse, build_case_view
from langcbm.serialization import StrictModel

_HOST = "127.0.0.1"
_STATIC_DIRECTORY = Path(__file__).with_name("static")

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}

_MAX_FIELD_LENGTH = 500
_MAX_SENTENCE_LENGTH = 5000


class CaseRequest(StrictModel):
    """The reviewer, and the state of the case that they last saw. See `CaseEditor`."""

    model_config = ConfigDict(str_max_length=_MAX_FIELD_LENGTH)

    who: ReviewerName
    model_hash: str
    seen_entry_ids: frozenset[str]
    entry_id: str = Field(pattern="^[0-9a-f]{16}$")
    replace: bool = False


class EditRequest(CaseRequest):
    said: dict[str, str | tuple[str, ...] | StrictBool | None]
    action: Literal["set", "accept"] = "set"
    is_suggestion: bool = False


class UndoRequest(CaseRequest):
    target_id: str


class SentenceRequest(CaseRequest):
    text: str = Field(max_length=_MAX_SENTENCE_LENGTH)


@dataclass(frozen=True)
class SentenceResponse:
    understanding: ParsedCorrection
    case: CaseView


@dataclass(frozen=True)
class QueueResponse:
    """`warning` is set if the results changed and could not be reloaded."""

    page: QueuePage
    warning: str


def serve_review(results: Path, model: str | None, images: Path | None, port: int) -> None:
    """Serve the review page on loopback. The images and write access are checked at startup."""
    access, fragment = AccessPolicy.from_host(_HOST), ""
    if access.token is None:  # a configured token outlives the process, so it is never printed
        access = replace(access, token=secrets.token_hex(24))
        fragment = f"/#token={access.token}"  # a browser sends no fragment, so no log can hold it
    with bind_socket(_HOST, port) as listener:
        configure_server_logging(logging.WARNING)
        session = ReviewSession.open(results, model, images)
        image_root = session.table.image_root
        with session.corrections.acquire_lock():
            app = create_review_app(session, access)
        # Warm up the extractor, unless it has a judge, which is too large to load eagerly.
        if read_judge_settings(session.model.bundle.directory) is None:
            session.bottleneck.extractor.match_statements(["Load what reads free wording."])
        gc.freeze()  # otherwise each full collection would traverse every row
        print(
            *session.list_warnings(),
            f"{len(session.table):,} cases of model {session.model_version}, "
            f"with their images in {image_root}.",
            f"Corrections are saved to {session.corrections.path} as they are made.",
            f"Review at {get_socket_url(listener)}{fragment}",
            sep="\n",
            flush=True,
        )
        run_server(app, listener)


def create_review_app(session: ReviewSession, access: AccessPolicy) -> FastAPI:
    files = {file.name: file for file in _STATIC_DIRECTORY.iterdir() if file.suffix in _MEDIA_TYPES}
    static_router = APIRouter()

    @static_router.get("/static/{name}")
    def get_static_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404, "There is no such file.")
        return Response(files[name].read_bytes(), media_type=_MEDIA_TYPES[files[name].suffix])

    @static_router.get("/")
    def get_index() -> Response:
        return get_static_file("index.html")

    # The static files hold no data, and must be public because the page prompts for the token.
    public_paths = ("/", *(f"/static/{name}" for name in files))
    return create_app(
        [static_router, _create_api_router(session)],
        replace(access, public_paths=public_paths),
        ServerMetrics(),
        {},
    )


class ResultsReloader:
    """Holds the session of the latest readable results file, which `score` may replace."""

    def __init__(self, session: ReviewSession) -> None:
        self.warning = ""
        self._lock, self._signature = Lock(), session.table.file_signature
        self._session, self._queue = session, ReviewQueue(session)

    def get_session(self) -> ReviewSession:
        with self._lock:
            self._reload_if_changed()
            return self._session

    def get_queue(self) -> ReviewQueue:
        with self._lock:
            self._reload_if_changed()
            return self._queue

    def _reload_if_changed(self) -> None:
        signature = get_file_signature(self._session.table.path)
        if signature == self._signature:
            return
        self._signature = signature
        try:
            session = self._session.reopen()
            _ = session.table.image_root  # raises if the images cannot be found
            self._session, self._queue, self.warning = session, ReviewQueue(session), ""
        except (LangCBMError, OSError) as error:
            self.warning = f"The results have changed, and the earlier ones are shown. {error}"


def _create_api_router(initial_session: ReviewSession) -> APIRouter:
    router = APIRouter(prefix="/api", dependencies=[Depends(_convert_errors, scope="function")])
    reloader, vlm_lock = ResultsReloader(initial_session), Lock()
    has_vlm_extra = find_spec("transformers") is not None

    def create_editor(case_id: str, request: CaseRequest) -> CaseEditor:
        session = reloader.get_session()
        if request.model_hash != session.model.content_hash:
            raise StaleStateError(
                "Another model has scored these images since the page was loaded."
            )
        row = session.get_row_index(case_id)
        return CaseEditor(
            session, row, request.who, request.seen_entry_ids, request.entry_id, request.replace
        )

    @router.get("/setup")
    def get_setup() -> SetupResponse:
        session = reloader.get_session()
        return SetupResponse(
            file=session.table.path.name.encode(errors="replace").decode(),
            model_version=session.model_version,
            model_hash=session.model.content_hash,
            groups=[
                GroupView.from_group(name, group) for name, group in session.schema.groups.items()
            ],
            classes=session.classes,
            crop=session.model.bundle.manifest.image.crop,
            can_reread=has_vlm_extra and session.model.readout_name != "generate",
            warnings=session.list_warnings(),
        )

    @router.post("/queue")
    def query_queue(query: QueueQuery) -> QueueResponse:
        return QueueResponse(reloader.get_queue().get_page(query), reloader.warning)

    @router.get("/cases/{case_id}")
    def get_case(case_id: str) -> CaseView:
        session = reloader.get_session()
        session.corrections.refresh()
        return build_case_view(session, session.get_case(session.get_row_index(case_id)))

    @router.get("/cases/{case_id}/picture")
    def get_image(case_id: str) -> Response:
        session = reloader.get_session()
        with open_scored_file(session.table, session.get_row_index(case_id)) as content:
            png = render_png(content, session.model.bundle.manifest.image.decoder_version)
        return Response(png, media_type="image/png")

    @router.post("/cases/{case_id}/say")
    def apply_changes(case_id: str, body: EditRequest) -> CaseView:
        editor = create_editor(case_id, body)
        case = editor.apply_changes(body.said, body.action, is_suggestion=body.is_suggestion)
        return build_case_view(editor.session, case)

    @router.post("/cases/{case_id}/sentence")
    def apply_sentence(case_id: str, body: SentenceRequest) -> SentenceResponse:
        editor = create_editor(case_id, body)
        correction = parse_correction_text(
            body.text, editor.get_editable_case().revised.concepts, editor.session.bottleneck
        )
        values = {
            CONCEPT_FIELD_PREFIX + group: value for group, value in correction.concepts.items()
        }
        return SentenceResponse(
            correction, build_case_view(editor.session, editor.apply_changes(values))
        )

    @router.post("/cases/{case_id}/undo")
    def undo_entry(case_id: str, body: UndoRequest) -> CaseView:
        editor = create_editor(case_id, body)
        return build_case_view(editor.session, editor.undo_entry(body.target_id))

    @router.post("/cases/{case_id}/reread")
    def reread_image(case_id: str, body: CaseRequest) -> RereadResponse:
        """Run the VLM again, conditioned on the reviewed concepts. This writes no correction."""
        editor = create_editor(case_id, body)
        session, case = editor.session, editor.get_editable_case()
        if not case.reviewed_concepts:
            raise LangCBMError("Confirm or correct a finding first, for the model to start from.")
        with vlm_lock, open_scored_file(session.table, case.row_index) as content:
            reread_concepts = session.model.reread(content, case.reviewed_concepts).concepts
        current_concepts = case.revised.concepts
        return RereadResponse(
            {
                group: value
                for group, value in reread_concepts.items()
                if group not in case.reviewed_concepts and value != current_concepts.get(group)
            }
        )

    @router.get("/export")
    def download_export(
        directory: Annotated[Path, Depends(_create_temporary_directory)],
    ) -> FileResponse:
        output_path = directory / "corrected.csv"
        export_results(reloader.get_session(), output_path)
        return FileResponse(output_path, media_type="text/csv", filename=output_path.name)

    return router


async def _convert_errors() -> AsyncIterator[None]:
    try:
        yield
    except StaleStateError as error:
        raise HTTPException(409, str(error)) from error
    except UnknownCaseError as error:
        raise HTTPException(410, str(error)) from error
    except ConfirmationRequiredError as error:
        raise HTTPException(428, str(error)) from error
    except UnreadableImageError as error:
        raise HTTPException(404, f"The picture cannot be opened: {error}.") from error


def _create_temporary_directory() -> Iterator[Path]:
    """A dependency whose directory is removed after the response has been sent."""
    with TemporaryDirectory() as directory:
        yield Path(directory)
