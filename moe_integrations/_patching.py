"""The one way in which we change another library's class, module or object.

docs/patches.md lists what each import patches.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import Any

Stock = Callable[..., Any]  # The function or the bound method that a patch has replaced.
_ABSENT = object()


def patch(*targets: object, **values: object) -> contextlib.ExitStack:
    """Replaces attributes of each target at once, and for good.

    In a `with` statement, the end of the block takes the change back. On one object, a value may
    hide a method of its class. The attributes must exist, so that a renamed one raises.
    """
    with contextlib.ExitStack() as undo:
        for target in targets:
            for name, value in values.items():
                stock = getattr(target, name)
                undo.callback(_set, target, name, vars(target).get(name, _ABSENT))
                _set(target, name, value.of(target, stock) if isinstance(value, Around) else value)
        return undo.pop_all()


def _set(target: object, name: str, value: object) -> None:
    if isinstance(target, type):
        delattr(target, name) if value is _ABSENT else setattr(target, name, value)
    elif value is _ABSENT:
        vars(target).pop(name, None)
    else:
        vars(target)[name] = value  # This passes by the `__setattr__` of an nn.Module.


@dataclass(frozen=True)
class Around:
    """A value for `patch` that is given what it replaces, and keeps its signature.

    A method becomes `function(self, stock, ...)`, and a module's function `function(stock, ...)`.

    Args:
        when: for a class, which of its instances are affected; by default all.
    """

    function: Callable[..., Any]
    when: Callable[[Any], object] = lambda _: True

    def of(self, target: object, stock: Any) -> Any:
        if isinstance(target, type):
            if isinstance(stock, property):
                return property(self.of(target, stock.fget))

            @functools.wraps(stock)
            def method(owner: object, /, *args: Any, **kwargs: Any) -> Any:
                if self.when(owner):
                    return self.function(owner, MethodType(stock, owner), *args, **kwargs)
                return stock(owner, *args, **kwargs)

            return method
        if getattr(stock, "func", None) is self.function:  # It is patched already.
            return stock
        if isinstance(target, ModuleType):
            return functools.update_wrapper(functools.partial(self.function, stock), stock)
        # Unlike a closure, a partial follows its object into a copy or a pickle.
        replacement: Any = functools.partial(self.function, target, stock)
        replacement.__wrapped__ = stock
        return replacement


class StandIn(ModuleType):
    """A value for `patch`: `module` with some changes, which only the patched module sees."""

    def __init__(self, module: ModuleType, **changes: object) -> None:
        super().__init__(module.__name__)
        vars(self).update(changes, __getattr__=functools.partial(getattr, module))
