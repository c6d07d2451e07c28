"""A command reports bad input as one line."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def one_line_errors(command: str) -> Iterator[None]:
    """Ends the process with the message of a ValueError, TypeError or OSError."""
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        sys.exit(f"{command}: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(f"{command}: stopped")
