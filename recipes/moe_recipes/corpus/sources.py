"""What a path in the options stands for: files, folders, patterns, or a data set on the Hub."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_recipes.config import listed
from moe_recipes.folder import outputs_in
from moe_recipes.text import tell

_HUB = "hf:"
# Hidden files, and what systems and editors leave in a folder unasked.
_CLUTTER = re.compile(
    r"(?is)(\.|~\$).*|(eh)?thumbs\.db|desktop\.ini|__MACOSX|Icon\r|.*:Zone\.Identifier"
    r"|\$RECYCLE\.BIN|System Volume Information|lost\+found|@eaDir"
)


class HubSet(NamedTuple):
    """From `hf:NAME[:CONFIG[:SPLIT]]`."""

    name: str
    config: str = ""
    split: str = "train"

    def __str__(self) -> str:
        return _HUB + ":".join(self)


Source = Path | HubSet


def sources_of(paths: Any) -> list[Source]:
    """For one path, or several in their order. The files of a folder or pattern go by name."""
    if not listed(paths):
        raise ValueError("a list of paths in the data's options is empty")
    return [source for path in listed(paths) for source in _sources_of(path)]


def without(paths: Any, held_out: Any) -> Any:
    """`paths`, less the files of the validation set that lie among them, if any others remain."""
    if paths is None:
        return None
    every = sources_of(paths)
    taken = {one.resolve() for one in sources_of(held_out) if isinstance(one, Path)}
    rest = [str(one) for one in every if not isinstance(one, Path) or one.resolve() not in taken]
    if len(rest) in (0, len(every)):
        return paths
    tell(f"Leaving {len(every) - len(rest)} of the files out of training, for data.val_path.")
    return rest


def _sources_of(given: str) -> list[Any]:
    path = Path(given).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _by_name(_files_below(path, set()))
    if given.startswith(_HUB):
        if given == _HUB or given.startswith(f"{_HUB}//"):
            raise ValueError(f"{given!r} names no data set; write {_HUB}OWNER/NAME")
        return [HubSet(*given.removeprefix(_HUB).split(":", 2))]
    found = _by_name(map(Path, glob.glob(str(path), recursive=True)))
    if not found or found == [path]:  # It may be a broken link, or a device.
        raise ValueError(
            f"there is no such file as {given!r}; a data set on the Hub is written {_HUB}NAME"
        )
    kept = (
        one for one in found if (one.is_file() or one.is_dir()) and not _CLUTTER.fullmatch(one.name)
    )
    return list(dict.fromkeys(file for one in kept for file in _sources_of(str(one))))


def _by_name(files: Iterator[Path]) -> list[Path]:
    return sorted(files, key=lambda file: (str(file).lower(), str(file)))


def _files_below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """It follows links, reads each folder once, and leaves out what a run has written."""
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    shown = sorted(path for path in folder.iterdir() if not _CLUTTER.fullmatch(path.name))
    if (folder / "dataset_info.json").exists() and (folder / "state.json").exists():
        shown = [path for path in shown if path.match("data*.arrow")]  # From `save_to_disk`.
    seen.update(output.resolve() for output in outputs_in(folder))
    for path in sorted(shown, key=Path.is_symlink):
        if path.is_dir():
            yield from _files_below(path, seen)
        elif not path.is_file():
            tell(f"Leaving out {str(path)!r}, which is a broken link or no regular file.")
        elif path.resolve() not in seen:
            yield path
