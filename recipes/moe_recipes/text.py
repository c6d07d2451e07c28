"""Text files, as people save them."""

from pathlib import Path

import charset_normalizer

MAX_FILE_BYTES = 256 * 2**20


def check_file(path: str | Path) -> None:
    if not Path(path).is_file():
        raise ValueError(f"data.path is {str(path)!r}, but there is no such file")
    if (size := Path(path).stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(
            f"{str(path)!r} has {size} bytes; the limit is {MAX_FILE_BYTES} (256 MiB) a file"
        )


def read_text(path: str | Path) -> str:
    """The file's text, with LF line ends."""
    check_file(path)
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise ValueError(f"{str(path)!r} is not text in UTF-8, UTF-16 or Windows-1252")
    return str(text).replace("\r\n", "\n").replace("\r", "\n")
