"""Process-wide settings that entry points apply: the garbage collector and the data umask."""

import atexit
import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from langcbm.errors import LangCBMError

UMASK_VARIABLE = "LANGCBM_UMASK"
_PRIVATE_UMASK = "077"


def configure_garbage_collector() -> None:
    """Collect less often, and not at exit.

    With the defaults, the collector spends seconds on the objects of torch or MLflow, on import and
    at exit. It cannot be disabled, because each request to a VLM server leaves reference cycles.
    """
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def get_data_umask() -> int:
    """Return the umask for patient data: `LANGCBM_UMASK`, or else 077.

    Raises:
        LangCBMError: if the variable is not an octal umask that leaves the owner full access.
    """
    text = os.environ.get(UMASK_VARIABLE, "").strip() or _PRIVATE_UMASK
    if not re.fullmatch("0?0[0-7]{2}", text):
        raise LangCBMError(
            f"{UMASK_VARIABLE} must be an octal umask that starts with 0, not {text!r}. "
            "007 shares files with their group."
        )
    return int(text, 8)


@contextmanager
def apply_data_umask() -> Iterator[None]:
    """Create files with `get_data_umask`, in this process and its children.

    The umask belongs to the whole process, so only entry points use this.
    """
    previous_umask = os.umask(get_data_umask())
    try:
        yield
    finally:
        os.umask(previous_umask)
