"""Reads records from JSON Lines, a JSON array, CSV, Parquet, Arrow, or a data set on the Hub."""

import csv
import glob
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from moe_recipes.corpus.sources import HubSet, Source
from moe_recipes.errors import first_sentence
from moe_recipes.text import BLOCK_BYTES, MAX_FILE_BYTES, suffix_of

_COLUMNAR = (".parquet", ".arrow")
_ROWS_AT_ONCE = 1024
_QUOTES = "If a cell starts with a quotation mark, quote it as CSV does, or save JSON Lines"

# Each with its file and line, to begin an error with.
Records = Iterator[tuple[str, Any]]


def is_columnar(source: Source) -> bool:
    """Whether `columnar_records` reads it. All others are files of text."""
    return isinstance(source, HubSet) or source.suffix.lower() in _COLUMNAR


def columnar_records(source: Source) -> Records:
    if not find_spec("datasets"):
        raise ValueError(f"{str(source)!r} needs datasets; install this package's `data` extra")
    try:
        for number, row in enumerate(_rows_of(source), 1):
            yield f"{str(source)!r}, row {number},", row
    except (ValueError, OSError) as error:
        raise ValueError(f"cannot read {str(source)!r}: {first_sentence(error)}") from error


def _rows_of(source: Source) -> Iterator[Any]:
    if isinstance(source, Path) and source.suffix.lower() == ".parquet":
        from pyarrow.parquet import ParquetFile  # datasets reads ahead, and so grows with the file.

        with ParquetFile(source, pre_buffer=False, buffer_size=BLOCK_BYTES) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                yield from batch.to_pylist()
        return
    from datasets import load_dataset

    if isinstance(source, HubSet):
        name, config, split = source
        yield from load_dataset(name, config or None, split=split, streaming=True)
    else:
        pattern = glob.escape(str(source.absolute()))
        yield from load_dataset("arrow", data_files=pattern, split="train", streaming=True)


def json_records(file: Path, blocks: Iterable[str], may_be_array: bool) -> Records:
    """A line each, or the items of one array."""
    lines = numbered_lines(blocks)
    for number, line in lines:
        if may_be_array and line.lstrip().startswith("["):
            yield from _items(file, "\n" * (number - 1) + line, lines)
        else:
            may_be_array, place = False, f"{str(file)!r}, line {number},"
            yield place, _record_in(line, place)


def csv_records(file: Path, blocks: Iterable[str], delimiter: str) -> Records:
    csv.field_size_limit(MAX_FILE_BYTES)
    lines = itertools.chain.from_iterable(io.StringIO(block, newline="") for block in blocks)
    rows = csv.DictReader(lines, delimiter=delimiter, restval="", strict=True)
    try:
        for row in rows:
            place = f"{str(file)!r}, line {rows.line_num},"
            if None in row:
                raise ValueError(f"{place} has more cells than the header; quote its text")
            if delimiter == "\t" and any(map(_holds_a_row, row.values())):
                raise ValueError(f"{place} ends a cell that seems to hold other rows. {_QUOTES}")
            yield place, row
    except csv.Error as error:
        place = f"{str(file)!r}, line {rows.line_num + 1},"
        raise ValueError(f"{place} is not CSV: {error}. {_QUOTES}") from error


def _holds_a_row(cell: str) -> bool:
    """Many TSV files are not quoted, and there a quotation mark would swallow the next lines."""
    return "\t" in cell.partition("\n")[2]


def delimiter_for(file: Path, start: str, column: str) -> str | None:
    """That of a .csv or .tsv file whose header has `column`."""
    if suffix_of(file) in (".csv", ".tsv"):
        header = start.partition("\n")[0][: 2**16].replace("\r", "")
        for delimiter in "\t,;" if suffix_of(file) == ".tsv" else ",;\t":
            if column in next(csv.reader([header], delimiter=delimiter), ()):
                return delimiter
    return None


def numbered_lines(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    lines = (line for block in blocks for line in block.removesuffix("\n").split("\n"))
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _items(file: Path, first: str, lines: Iterator[tuple[int, str]]) -> Records:
    parts, size = [first], len(first)
    for _, line in lines:
        parts.append(line)
        if (size := size + len(line)) > MAX_FILE_BYTES:
            raise ValueError(f"{str(file)!r} is a JSON array of over 256 MiB; save JSON Lines")
    try:
        records = json.loads("\n".join(parts))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{str(file)!r} is not a JSON array: {error}") from error
    for number, record in enumerate(records, 1):
        yield f"{str(file)!r}, item {number},", record


def _record_in(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = str(error).replace("line 1 ", "")
        if line.strip() == "{":
            reason = "the file must be one array of records, or have a record on each line"
        raise ValueError(f"{place} is not a line of JSON Lines: {reason}") from error
