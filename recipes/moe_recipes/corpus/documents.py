"""A corpus as pieces of documents. A document is a file of plain text, or one record's text."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_recipes.corpus import records
from moe_recipes.corpus.sources import Source
from moe_recipes.text import Note, read_blocks, suffix_of, tell

_JSON = (".jsonl", ".ndjson", ".json")
# A tokenizer takes a hundred times a text's memory, so it gets pieces. They end before a space
# where they can, since a token ends there too.
_PIECE = re.compile(r"(?s).{1,16384}(?:\Z|(?<=\S)(?= ))|.{1,16384}")


class Piece(NamedTuple):
    text: str
    opens_document: bool


def pieces_in(
    source: Any, field: str, encoding: str | None = None, note: Note = tell
) -> Iterator[Piece]:
    if records.is_columnar(source):
        rows = records.columnar_records(source)
    else:
        blocks = read_blocks(source, encoding, note)
        blocks = itertools.chain([start := next(blocks, "")], blocks)
        if suffix_of(source) in _JSON or _is_json_lines(source, start, field, note):
            rows = records.json_records(source, blocks, suffix_of(source) == ".json")
        elif delimiter := _csv_delimiter(source, start, field, note):
            rows = records.csv_records(source, blocks, delimiter)
        else:
            yield from pieces_of(block.replace("\r", "\n") for block in blocks)
            return
    for place, record in rows:
        yield from pieces_of([_text_of(record, field, place)])


def pieces_of(document: Iterable[str]) -> Iterator[Piece]:
    """They are the same, however the document is cut into blocks."""
    last, is_first = "", True
    for block in filter(None, document):
        *pieces, last = _PIECE.findall(last + block)
        for text in pieces:
            yield Piece(text, is_first)
            is_first = False
    if last:
        yield Piece(last, is_first)


def was_read_as_now(source: Source, field: str, note: Note) -> bool:
    """By the first release, which knew only plain text, and JSON Lines by their suffix."""
    if not isinstance(source, Path) or records.is_columnar(source):
        return False
    start = next(read_blocks(source, None, note), "")
    return suffix_of(source) in _JSON or not (
        _is_json_lines(source, start, field, note) or _csv_delimiter(source, start, field, note)
    )


def _is_json_lines(file: Path, start: str, field: str, note: Note) -> bool:
    """By its first two lines, since `split` drops the suffix."""
    if not re.match(r"\s*\{", start):
        return False
    try:
        lines = itertools.islice(records.numbered_lines([start]), 2)
        first, *_ = [json.loads(line) for _, line in lines]
    except (ValueError, RecursionError):
        return False
    if field not in first:
        note(
            f"Reading {str(file)!r} as plain text. If it is JSON Lines, give data.field as one of "
            f"{list(first)[:10]}."
        )
    return field in first


def _csv_delimiter(file: Path, start: str, field: str, note: Note) -> str | None:
    delimiter = records.delimiter_for(file, start, field)
    if delimiter is None and suffix_of(file) in (".csv", ".tsv"):
        note(
            f"Reading {str(file)!r} as plain text, since its header has no {field!r}. To read one "
            "column, give its name as data.field."
        )
    return delimiter


def _text_of(record: Any, field: str, place: str) -> str:
    if not isinstance(record, dict) or field not in record:
        found = f"the keys {list(record)[:10]}" if isinstance(record, dict) else "no object"
        raise ValueError(f"{place} has no string under data.field, {field!r}; it has {found}")
    if not isinstance(text := record[field], str):
        found = json.dumps(text, default=repr)[:40]
        raise ValueError(f"{place} has {found} under data.field, {field!r}; it must be a string")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{place} has half of a surrogate pair, which is not a character")
    return text
