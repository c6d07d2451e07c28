"""A corpus is a file, or a folder of them. A document is a file, or a line of JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moe_recipes.text import check_file, read_text

_JSON_LINES = (".jsonl", ".ndjson", ".json")
# A tokenizer takes a hundred times a text's memory, so it gets pieces. They end before a space
# where they can, since a token ends there too.
_PIECE = re.compile(r"(?s).{1,16384}(?:\Z|(?<=\S)(?= ))|.{1,16384}")


class Piece(NamedTuple):
    text: str
    opens_document: bool


def corpus_files(path: Path) -> list[Path]:
    """The file itself, or by name those in and below the folder that are not hidden."""
    files = [path]
    if path.is_dir():
        below = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        shown = [file for file in below if not any(part.startswith(".") for part in file.parts)]
        files = [path / file for file in sorted(shown, key=lambda f: (str(f).lower(), str(f)))]
    for file in files:
        check_file(file)
    return files


def pieces_in(file: Path, field: str) -> Iterator[Piece]:
    for document in _documents_in(file, field):
        yield from pieces_of(document)


def pieces_of(document: str) -> Iterator[Piece]:
    return (Piece(found[0], found.start() == 0) for found in _PIECE.finditer(document))


def _documents_in(file: Path, field: str) -> Iterator[str]:
    text = read_text(file)
    if file.suffix.lower() not in _JSON_LINES:
        yield text
        return
    for number, line in enumerate(re.finditer("(?m)^.*", text), 1):
        if line[0].strip():
            yield _text_of(line[0], field, f"{str(file)!r}, line {number},")


def _text_of(line: str, field: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = str(error).replace("line 1 ", "")
        raise ValueError(f"{place} is not a line of JSON Lines: {reason}") from error
    if not isinstance(record, dict) or not isinstance(text := record.get(field), str):
        found = f"the keys {list(record)[:10]}" if isinstance(record, dict) else "no object"
        raise ValueError(f"{place} has no string under data.field, {field!r}; it has {found}")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{place} has half of a surrogate pair, which is not a character")
    return text
