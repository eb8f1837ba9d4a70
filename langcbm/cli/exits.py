"""Exit codes, which a scheduler uses to decide whether to retry a command."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from langcbm.errors import LangCBMError, UnavailableError

EXIT_TOO_MANY_FAILURES = 1
EXIT_USER_ERROR = 2
EXIT_UNAVAILABLE = 3
EXIT_DISK_ERROR = 4
EXIT_INTERNAL_ERROR = 5
EXIT_TOO_MANY_OOD = 6
EXIT_RETRYABLE_FAILURES = 7
EXIT_UNSTABLE_INPUTS = 8


def exit_with_error(code: int, message: object) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(code)


@contextmanager
def map_errors_to_exit_codes() -> Iterator[None]:
    """Wrap each command and not the app, since typer itself exits with 1 on some errors."""
    try:
        yield
    except UnavailableError as error:
        exit_with_error(EXIT_UNAVAILABLE, error)
    except (LangCBMError, OSError) as error:
        exit_with_error(EXIT_USER_ERROR, error)
    except Exception:
        traceback.print_exc()
        sys.exit(EXIT_INTERNAL_ERROR)
