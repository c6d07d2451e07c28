"""Checks of options, with messages that name the argument, its value and what would work."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real

import torch

import moe_backends


def check_int(name: str, value: object, least: int = 1, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if value < least or (most is not None and value > most):  # type: ignore[operator]
        wanted = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} is {value}; it must be {wanted}")


def check_number(
    name: str, value: object, least: float = -math.inf, most: float = math.inf
) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    if not -math.inf < value < math.inf:  # type: ignore[operator]
        raise ValueError(f"{name} is {value}; it must be finite")
    if not least <= value <= most:  # type: ignore[operator]
        wanted = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} is {value}; it must be {wanted}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} is {value!r}; it must be one of {list(choices)}")


def check_backend(name: str) -> None:
    check_choice("backend", name, ["auto", *moe_backends.registered()])


def check_dtype(name: str, value: object, choices: Mapping[str, torch.dtype]) -> str:
    """`value` is one of these dtypes or of their short names. Returns the short name."""
    check_choice(name, value, [*choices, *choices.values()])
    return next(short for short, dtype in choices.items() if value in (short, dtype))
