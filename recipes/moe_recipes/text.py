"""Text files, as people save them."""

import codecs
import importlib
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import charset_normalizer

MAX_FILE_BYTES = 256 * 2**20  # Of what is read whole: a line, a JSON array, or with `read_text`.
BLOCK_BYTES = 2**22
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": _ZSTD}  # Their modules.
_TAR = re.compile(rb"(?s).{257}ustar(\x0000|  \x00)")

Note = Callable[[str], None]  # Takes a line about a guess that may be wrong.


def tell(line: str) -> None:
    """Prints once for all ranks."""
    if os.environ.get("RANK", "0") == "0":
        print(line, file=sys.stderr)


def suffix_of(file: Path) -> str:
    """In lower case, and without that of a compression."""
    return (Path(file.stem) if file.suffix.lower() in _COMPRESSED else file).suffix.lower()


def read_text(path: str | Path, encoding: str | None = None, note: Note = tell) -> str:
    """The file's text, with LF line ends. A CR that is left is a stray one within a line."""
    if not Path(path).is_file():
        raise ValueError(f"data.path is {str(path)!r}, but there is no such file")
    if (size := Path(path).stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(
            f"{str(path)!r} has {size} bytes; the limit is {MAX_FILE_BYTES} (256 MiB) a file"
        )
    return "".join(read_blocks(Path(path), encoding, note))


def read_blocks(path: Path, encoding: str | None = None, note: Note = tell) -> Iterator[str]:
    """The same for a file of any size, in blocks of whole lines. None is empty."""
    open_line = ""
    for text, is_last in _decoded(path, encoding, note):
        if text.count("\0") > len(text) / 100:  # Arrays of small numbers are valid UTF-8.
            raise _not_text(path, encoding)
        lines, end, open_line = (open_line + text).rpartition("\n")
        if len(open_line) > MAX_FILE_BYTES:
            raise ValueError(f"{str(path)!r} has a line of over 256 MiB, which is the limit")
        if block := lines + end + open_line * is_last:
            yield _with_line_feeds(block)


def _decoded(path: Path, given: str | None, note: Note) -> Iterator[tuple[str, bool]]:
    """With no encoding `given`, the first block that is not ASCII decides."""
    decoder, lines = None, 0
    for block, is_last in _byte_blocks(path):
        if decoder is None and (given or not block.isascii()):
            encoding = given or _detected(path, block if is_last else _whole_lines(block), note)
            try:
                "".encode(encoding)
            except LookupError:
                raise ValueError(f"data.encoding is {given!r}; give one such as cp1250") from None
            decoder, mark = codecs.getincrementaldecoder(encoding)(), "\ufeff"
        try:
            text = block.decode() if decoder is None else decoder.decode(block, is_last)
        except UnicodeDecodeError as error:
            line = lines + error.object[: error.start].decode(encoding, "replace").count("\n") + 1
            raise ValueError(
                f"{str(path)!r}, line {line}, has the byte {error.object[error.start]:#04x}, which "
                f"does not fit {'data.encoding' if given else 'its start'}, {encoding!r}"
            ) from error
        except UnicodeError:  # UTF-16 with no byte-order mark.
            raise _not_text(path, given) from None
        if decoder is not None:
            text, mark = text.removeprefix(mark), ""
        lines += text.count("\n")
        yield text, is_last


def _byte_blocks(path: Path) -> Iterator[tuple[bytes, bool]]:
    """Each, and whether it is the last."""
    try:
        module = importlib.import_module(_COMPRESSED.get(path.suffix.lower(), "io"))
    except ImportError:
        raise ValueError(f"{str(path)!r} needs zstd; install this package's `data` extra") from None
    damage = EOFError, zlib.error, lzma.LZMAError, getattr(module, "ZstdError", EOFError)
    try:
        with module.open(path, "rb") as file:
            if _TAR.match(block := file.read(BLOCK_BYTES)):
                raise ValueError(f"{str(path)!r} is a tar archive; unpack it first")
            while block:
                following = file.read(BLOCK_BYTES)
                yield block, not following
                block = following
    except (OSError, *damage) as error:
        raise ValueError(f"cannot read {str(path)!r}: {error}") from error


def _whole_lines(block: bytes) -> bytes:
    """So that it does not end within a character, in UTF-8 or UTF-16."""
    end = max(block.rfind(b"\n"), block.rfind(b" "))
    return block[: end + end % 2] if end > 0 else block


def _detected(path: Path, sample: bytes, note: Note) -> str:
    # At the default threshold, code and tables in Windows-1252 count as too messy to be text.
    found = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1.0).best()
    if found is None:
        raise _not_text(path, None)
    if found.encoding == "cp1252":
        note(f"Reading {str(path)!r} as Windows-1252. If that is wrong, give data.encoding.")
    return found.encoding


def _not_text(path: Path, encoding: str | None) -> ValueError:
    if encoding:
        return ValueError(f"{str(path)!r} is not text in data.encoding, {encoding!r}")
    return ValueError(
        f"{str(path)!r} is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark; "
        "if it has another encoding, give data.encoding"
    )


def _with_line_feeds(text: str) -> str:
    if "\r" not in text:
        return text
    text = re.sub(r"(?<!\r)\r+\n", "\n", text)
    return text.replace("\r", "\n") if text.count("\r") > text.count("\n") else text
