"""Attributes that hold for the length of a block."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def changed(target: object, **values: object) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)
