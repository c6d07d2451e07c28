"""A corpus is a file, or a folder of them. A document is a file, or a line of JSON Lines."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_recipes.folder import outputs_in
from moe_recipes.text import Note, check_file, read_text, tell

_JSON_LINES = (".jsonl", ".ndjson", ".json")
# Hidden files, and what systems and editors leave in a folder unasked.
_CLUTTER = re.compile(
    r"(?is)(\.|~\$).*|(eh)?thumbs\.db|desktop\.ini|__MACOSX|Icon\r|.*:Zone\.Identifier"
    r"|\$RECYCLE\.BIN|System Volume Information|lost\+found|@eaDir"
)
# A tokenizer takes a hundred times a text's memory, so it gets pieces. They end before a space
# where they can, since a token ends there too.
_PIECE = re.compile(r"(?s).{1,16384}(?:\Z|(?<=\S)(?= ))|.{1,16384}")


class Piece(NamedTuple):
    text: str
    opens_document: bool


def corpus_files(path: Path) -> list[Path]:
    """The file itself, or by name those in and below the folder."""
    files = [path]
    if path.is_dir():
        files = sorted(_files_below(path, set()), key=lambda f: (str(f).lower(), str(f)))
    for file in files:
        check_file(file)
    return files


def _files_below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """It follows links, reads each folder once, and leaves out what a run has written."""
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    shown = sorted(path for path in folder.iterdir() if not _CLUTTER.fullmatch(path.name))
    seen.update(output.resolve() for output in outputs_in(folder))
    for path in sorted(shown, key=Path.is_symlink):
        if path.is_dir():
            yield from _files_below(path, seen)
        elif not path.is_file():
            tell(f"Leaving out {str(path)!r}, which is a broken link or no regular file.")
        elif path.resolve() not in seen:
            yield path


def pieces_in(
    file: Path, field: str, encoding: str | None = None, note: Note = tell
) -> Iterator[Piece]:
    for document in _documents_in(file, read_text(file, encoding, note), field, note):
        yield from pieces_of(document)


def pieces_of(document: str) -> Iterator[Piece]:
    return (Piece(found[0], found.start() == 0) for found in _PIECE.finditer(document))


def is_json_lines_in_disguise(file: Path, field: str, note: Note) -> bool:
    """Whether `file` is JSON Lines without the suffix of that."""
    text = read_text(file, None, note)
    return file.suffix.lower() not in _JSON_LINES and _is_json_lines(file, text, field, note)


def _documents_in(file: Path, text: str, field: str, note: Note) -> Iterator[str]:
    if file.suffix.lower() in _JSON_LINES or _is_json_lines(file, text, field, note):
        for number, line in numbered_lines(text):
            yield _text_of(line, field, f"{str(file)!r}, line {number},")
    else:
        yield text.replace("\r", "\n")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    lines = (found[0] for found in re.finditer("(?m)^.*", text))
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _is_json_lines(file: Path, text: str, field: str, note: Note) -> bool:
    """By its first two lines, since `split` drops the suffix."""
    if not re.match(r"\s*\{", text):
        return False
    try:
        records = [json.loads(line) for _, line in itertools.islice(numbered_lines(text), 2)]
    except (ValueError, RecursionError):
        return False
    if field not in records[0]:
        note(
            f"Reading {str(file)!r} as plain text. If it is JSON Lines, give data.field as one of "
            f"{list(records[0])[:10]}."
        )
    return field in records[0]


def record_in(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = str(error).replace("line 1 ", "")
        raise ValueError(f"{place} is not a line of JSON Lines: {reason}") from error


def _text_of(line: str, field: str, place: str) -> str:
    record = record_in(line, place)
    if not isinstance(record, dict) or field not in record:
        found = f"the keys {list(record)[:10]}" if isinstance(record, dict) else "no object"
        raise ValueError(f"{place} has no string under data.field, {field!r}; it has {found}")
    if not isinstance(text := record[field], str):
        found = json.dumps(text)[:40]
        raise ValueError(f"{place} has {found} under data.field, {field!r}; it must be a string")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{place} has half of a surrogate pair, which is not a character")
    return text
