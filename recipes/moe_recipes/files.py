"""Writing files so that a failure names the file, and leaves the one before it whole."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system reports a full disk without a file's name. This gives `path`."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"cannot write {str(path)!r}: {error}") from error
    except (OSError, RuntimeError) as error:
        # After a failed write, `torch.save` raises an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
            raise OSError(f"cannot write {str(path)!r}: {cause.strerror}") from error
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which then takes the place of `path`."""
    draft = path.with_name(f"{path.name}.partial")
    try:
        with writing(path):
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """A file, or a folder such as a sharded checkpoint."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8", "replace")
