"""Settings of the base model and of a VLM server, and the configuration that a back end runs with.

Other settings modules import this one, so it loads neither torch nor an HTTP library.
"""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationError, field_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from langcbm.errors import LangCBMError, require_extra
from langcbm.serialization import StrictModel

VLM_API_KEY_VARIABLE = "LANGCBM_VLM_API_KEY"
VLM_MODEL_VARIABLE = "LANGCBM_VLM_MODEL"

ADAPTER_WEIGHTS_FILENAME = "adapter_model.safetensors"
ADAPTER_CONFIG_FILENAME = "adapter_config.json"
MODEL_FILE_PATTERNS = ("*.json", "*.safetensors", "*.jinja", "*.txt", "*.model")
"""The files of a base model. Pickled weights are never downloaded or copied."""

_ENDPOINT_PATH = "/chat/completions"

Precision = Literal["float32", "bfloat16", "int8"]


class InferenceConfig(StrictModel):
    """How a loaded back end runs the VLM. The back end resolves it once, when it loads."""

    backend: Literal["torch", "remote"]
    readout: Literal["one-pass", "generate"]
    """The strategy alone: the readout name `one-pass-int8` is `one-pass` here."""
    precision: Precision | None
    """The precision that runs, which may differ from the one requested. None on a server."""
    device: str | None
    """A torch device, such as `cpu` or `cuda:0`. None on a server."""
    batch_size: int = Field(ge=1)


def _check_revision(revision: str | None) -> str | None:
    if revision is not None and not re.fullmatch("[0-9a-f]{40}", revision):
        raise ValueError("must be a full commit hash")
    return revision


Revision = Annotated[str | None, AfterValidator(_check_revision)]


class VlmSettings(StrictModel):
    """The `vlm` section of params.yaml."""

    base: str
    revision: Revision = None
    prompt: str = Field(min_length=1)

    @property
    def is_local(self) -> bool:
        return Path(self.base).is_dir()

    def resolve_directory(self) -> Path:
        return resolve_model_directory(self.base, self.revision, "vlm.base", "vlm.revision")


def resolve_model_directory(
    name: str, revision: str | None, name_key: str, revision_key: str
) -> Path:
    """Return the local directory `name`, or else the Hugging Face snapshot of `name`.

    The hub is contacted only if the cache lacks `revision`. Errors name the two settings by
    `name_key` and `revision_key`.
    """
    if Path(name).is_dir():
        return Path(name)
    if revision is None or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise LangCBMError(
            f"{name_key} is {name!r}, which is neither a directory nor a Hugging Face name "
            f"with a commit hash in {revision_key}."
        )
    with require_extra("vlm", f"Loading {name}"):
        from huggingface_hub import snapshot_download
    download = partial(
        snapshot_download, name, revision=revision, allow_patterns=list(MODEL_FILE_PATTERNS)
    )
    with suppress(OSError):
        cached_directory = Path(download(local_files_only=True))
        if any(cached_directory.glob("*.safetensors")):
            return cached_directory
    try:
        return Path(download())
    except OSError as error:
        raise LangCBMError(f"Cannot download {name}@{revision}: {error}") from error


def list_model_files(model_directory: Path) -> list[Path]:
    return sorted(file for pattern in MODEL_FILE_PATTERNS for file in model_directory.glob(pattern))


class _NonBlankEnvironmentSource(EnvSettingsSource):
    """Strips whitespace from each variable, and treats a blank variable as unset."""

    def __call__(self) -> dict[str, Any]:
        return {name: text.strip() for name, text in super().__call__().items() if text.strip()}


class VlmServerSettings(BaseSettings):
    """A remote VLM server. A field that is not passed is read from its environment variable.

    These settings are sent to a cluster's workers, so the API key is not among them.
    """

    model_config = SettingsConfigDict(
        extra="forbid",
        frozen=True,
        case_sensitive=True,
        env_prefix="LANGCBM_VLM_",
        populate_by_name=True,
    )

    url: str = Field(validation_alias="LANGCBM_VLM_URL")
    model: str | None = Field(default=None, validation_alias=VLM_MODEL_VARIABLE)
    """The served model name. A server with a single model needs none."""
    concurrency: int = Field(default=16, ge=1, le=512, validation_alias="LANGCBM_VLM_CONCURRENCY")
    timeout_seconds: float = Field(
        default=120, gt=0, le=86_400, validation_alias="LANGCBM_VLM_TIMEOUT"
    )
    """The request timeout: how long to wait for one complete response."""
    retry_timeout_seconds: float = Field(
        default=30, ge=0, le=86_400, validation_alias="LANGCBM_VLM_PATIENCE"
    )
    """The retry timeout: how long to retry a request, from its first failure."""

    def __init__(self, **arguments: Any) -> None:
        """Raise LangCBMError, which names the invalid argument or variable."""
        try:
            super().__init__(**arguments)
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            names = {str(f.validation_alias): name for name, f in type(self).model_fields.items()}
            name = names.get(key, key)
            source = f"The VLM server's {name}" if name in arguments else key
            reason = problem["msg"].removeprefix("Value error, ")
            # The ValidationError quotes the input, which may be a URL with a password.
            raise LangCBMError(f"{source}: {reason}.") from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, _NonBlankEnvironmentSource(settings_cls)

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        check_url(url, VLM_API_KEY_VARIABLE)
        return url.strip()


def check_url(url: str, key_variable: str) -> None:
    """Raise ValueError for an invalid server URL. A URL that may hold a secret is not quoted."""
    if any(character in url for character in "@?#"):
        raise ValueError(f"it may hold no password or query; a key goes in {key_variable}")
    parts = urlsplit(url.strip())
    is_printable = url.strip().isprintable() and " " not in url.strip()
    has_address = parts.scheme in ("http", "https") and parts.hostname
    if not is_printable or not has_address or parts.port == 0:
        raise ValueError(f"{url!r} must look like http://HOST:8000")


def get_endpoint_url(url: str) -> str:
    """Return the chat completions endpoint for a server address, an API root or the endpoint."""
    url = url.strip().rstrip("/")
    return url if url.endswith(_ENDPOINT_PATH) else f"{url.removesuffix('/v1')}/v1{_ENDPOINT_PATH}"
