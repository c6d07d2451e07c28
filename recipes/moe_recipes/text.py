"""Text files, as people save them."""

from pathlib import Path

import charset_normalizer

MAX_FILE_BYTES = 256 * 2**20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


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
    # At the default threshold, code and tables in Windows-1252 count as too messy to be text.
    found = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=1.0).best()
    # Arrays of small numbers are valid UTF-8, and their zeros give them away.
    if found is None or (text := str(found)).count("\0") > len(text) / 100:
        raise ValueError(
            f"{str(path)!r} is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")
