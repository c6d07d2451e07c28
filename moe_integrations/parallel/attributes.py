"""Attributes that hold for the length of a block."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def changed(target: object, /, **values: object) -> Iterator[None]:
    """Sets attributes on one object, which may hide methods of its class, then takes them back."""
    for name in values:
        getattr(target, name)  # Another library may have renamed it.
    before = {name: vars(target)[name] for name in values if name in vars(target)}
    vars(target).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(target).pop(name, None)
        vars(target).update(before)
