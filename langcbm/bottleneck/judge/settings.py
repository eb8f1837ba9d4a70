"""The judge's settings: its model or server, and its probability threshold."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from langcbm.serialization import StrictModel
from langcbm.vlm.settings import Revision, check_url, resolve_model_directory

JUDGE_API_KEY_VARIABLE = "LANGCBM_JUDGE_API_KEY"


class JudgeSettings(StrictModel):
    """The `judge` section of params.yaml."""

    model: str = Field(min_length=1)
    """A Hugging Face repository ID or a directory. With `url`, the model name on the server."""
    revision: Revision = None
    url: str | None = None
    """An OpenAI-compatible server."""
    concurrency: int = Field(default=8, ge=1, le=256)
    threshold: float = Field(default=0.9, gt=0, lt=1)
    shortlist: bool = True
    """Whether to test only the groups that have a word stem in common with the statement."""

    @model_validator(mode="after")
    def _check_url(self) -> Self:
        """A field validator would put the URL, including any password, in the error message."""
        if self.url is not None:
            try:
                check_url(self.url, JUDGE_API_KEY_VARIABLE)
            except ValueError as error:
                raise ValueError(f"url: {error}") from None
        return self

    def resolve_directory(self) -> Path:
        return resolve_model_directory(self.model, self.revision, "judge.model", "judge.revision")
