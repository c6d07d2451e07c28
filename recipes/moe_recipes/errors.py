"""A command reports a user's error as one line, and a bug with its traceback."""

import contextlib
import dis
import re
import sys
from collections.abc import Iterator

_PACKAGES = ("moe_backends", "moe_integrations", "moe_recipes")


def is_users_error(error: BaseException) -> bool:
    """Whether the system refused, or one of our own `raise` statements did.

    A ValueError or TypeError from anywhere else, such as a call with the wrong arguments, is a bug.
    """
    if isinstance(error, OSError):
        return True
    if not isinstance(error, ValueError | TypeError) or (last := error.__traceback__) is None:
        return False
    while last.tb_next:
        last = last.tb_next
    package = last.tb_frame.f_globals.get("__package__") or ""
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return package.partition(".")[0] in _PACKAGES and instruction == "RAISE_VARARGS"


def first_sentence(error: BaseException) -> str:
    """Of another library's error, to give as the reason within one line."""
    return re.split(r"\n|(?<=\.) ", str(error))[0]


@contextlib.contextmanager
def one_line_errors(command: str) -> Iterator[None]:
    """Ends the process with the message of a user's error."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(f"{command}: stopped")
    except Exception as error:
        if not is_users_error(error):
            raise
        sys.exit(f"{command}: {' '.join(str(error).split())}")
