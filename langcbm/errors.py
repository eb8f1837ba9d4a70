"""The errors that are reported to users without a traceback, and helpers for their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class LangCBMError(Exception):
    """An error that the user can fix. Its message names the cause and its location."""


class UnavailableError(LangCBMError):
    """A server or a network share is unreachable. The operation can be retried later."""


class VlmUnavailableError(UnavailableError):
    """The VLM server is down or keeps failing."""


def format_list(items: Iterable[object], limit: int = 10) -> str:
    """Return `a, b, c and 7 more`, with at most `limit` items, for use in a message."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Convert a failed import in the block to a LangCBMError that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise LangCBMError(
            f"{purpose} needs the package `{error.name}`. Install LangCBM with its `{extra}` extra."
        ) from error
