"""A corpus is tokenised once, a file at a time, into one file that is then mapped into memory.

Format 1 is the ids and nothing else, as little-endian integers without a sign. The file's name,
`<digest>.v1.<dtype>`, has their width and a digest of all that they depend on. The guesses that
were made in reading lie beside it, in `<digest>.v1.notes`, and are told to every run.
"""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from moe_recipes.corpus.documents import Piece, pieces_in, was_read_as_now
from moe_recipes.corpus.sources import Source, sources_of
from moe_recipes.corpus.tokenizer import Tokenizer
from moe_recipes.files import replacing, write_text
from moe_recipes.text import Note, tell

FORMAT_VERSION = 1
_CHARACTERS_AT_ONCE = 2**19


def cached_tokens(
    path: Any, field: str, tokenizer: Tokenizer, cache_dir: str | None, encoding: str | None = None
) -> np.ndarray:
    """The ids of the corpus at `path`. If several processes ask, one works and the others wait."""
    files = sources_of(path)
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(cache_dir).expanduser() if cache_dir else home / "moe-integrations" / "corpora"
    folder.mkdir(parents=True, exist_ok=True)
    dtype = _dtype(tokenizer)
    suffix = f".v{FORMAT_VERSION}.{dtype.name}"
    cache = folder / (_digest(files, field, encoding, tokenizer.files) + suffix)
    older = folder / (_digest(files, field, tokenizer.files) + suffix)  # The first release's name.
    notes = cache.with_suffix(".notes")
    with FileLock(cache.with_suffix(".lock")):
        if not cache.exists():
            guesses: list[str] = []
            with replacing(cache) as draft:
                if (
                    older.exists()
                    and not encoding
                    and all(was_read_as_now(file, field, guesses.append) for file in files)
                ):
                    older.replace(draft)
                else:
                    pieces = _with_progress(files, field, encoding, guesses.append)
                    with draft.open("wb") as file:
                        file.writelines(run.tobytes() for run in encoded(pieces, tokenizer))
                if guesses:
                    write_text(notes, "\n".join(dict.fromkeys(guesses)))
    if notes.exists():
        tell(notes.read_text("utf-8"))
    return np.memmap(cache, dtype, "r") if cache.stat().st_size else np.empty(0, dtype)


def encoded(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Runs of ids, with the tokenizer's separator between documents."""
    dtype, separator = _dtype(tokenizer), list[int]()
    for batch in _batches(pieces):
        runs = []
        for piece, ids in zip(batch, tokenizer.encode([p.text for p in batch]), strict=True):
            runs += [separator, ids] if piece.opens_document else [ids]
            separator = tokenizer.separator
        yield np.concatenate([np.asarray(run, dtype) for run in runs])


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64  # Even a short piece takes memory.
        if size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _with_progress(
    files: list[Source], field: str, encoding: str | None, note: Note
) -> Iterator[Piece]:
    sizes = [file.stat().st_size if isinstance(file, Path) else 0 for file in files]
    with tqdm(desc="Tokenising", total=sum(sizes), unit="B", unit_scale=True, delay=1) as bar:
        for file, end in zip(files, itertools.accumulate(sizes), strict=True):
            for piece in pieces_in(file, field, encoding, note):
                yield piece
                bar.update(min(len(piece.text), end - bar.n) if end else len(piece.text))
            bar.update(end - bar.n)


def _dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")


def _digest(files: list[Source], *options: object) -> str:
    stamps = [
        (str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) if isinstance(f, Path) else f
        for f in files
    ]
    return hashlib.sha256(ascii((stamps, *options)).encode()).hexdigest()[:32]
