"""Changes a method of one object, and leaves its class alone."""

import functools
from collections.abc import Callable
from typing import Any


def override(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """From now on `owner.name(...)` is `function(owner, the method before, ...)`.

    The method keeps its signature, which transformers reads, and `owner` can still be copied.
    """
    method = getattr(owner, name)
    if getattr(method, "func", None) is not function:
        replacement: Any = functools.partial(function, owner, method)
        replacement.__wrapped__ = method
        setattr(owner, name, replacement)
