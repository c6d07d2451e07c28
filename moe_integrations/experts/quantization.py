"""How a module of experts holds quantised weights.

A weight's parameter keeps its name, and holds the codes. Its scales are a parameter beside it,
whose name says the format and its version. So whatever saves, cuts or moves the experts' tensors
takes both along, and no loader can take one format for another.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_backends.quantized import FORMATS, Quantized, dequantize
from moe_integrations.experts.expert_map import ShardSpec

VERSION = 1
_SCALES = re.compile(r"_scales_(\w+)_v(\d+)")

Specs = dict[str, ShardSpec]


@dataclasses.dataclass(frozen=True)
class Quantization:
    """A module's `quantized_as`."""

    format: str
    block: int
    names: tuple[str, ...]  # Of its first and second weights.
    shapes: tuple[tuple[int, ...], ...]  # Theirs, in one process and before they were quantised.
    transposed: bool  # Whether those are [E, in, out]. Codes are always [E, out, words].

    def scales_name(self, name: str) -> str:
        return f"{name}_scales_{self.format}_v{VERSION}"

    def matrices(self, name: str) -> tuple[int, int, int]:
        """[E, out, in]"""
        experts, rows, columns = self.shapes[self.names.index(name)]
        return (experts, columns, rows) if self.transposed else (experts, rows, columns)

    def scale_bytes(self, name: str) -> int:
        """For one output feature."""
        return -(-self.matrices(name)[2] // self.block) * FORMATS[self.format].scale_dtype.itemsize

    def check_slices(self, slices: int) -> None:
        hidden_dim = self.matrices(self.names[1])[2]
        if slices > 1 and hidden_dim % (slices * self.block):
            raise ValueError(
                f"expert_slices is {slices}, which cuts a hidden size of {hidden_dim} inside the "
                f"blocks of {self.block} that {self.format} has; take fewer slices"
            )

    def specs_of_codes(self, specs: Specs) -> Specs:
        """How the codes and scales are cut, given how the weights are."""
        specs, kind = dict(specs), FORMATS[self.format]
        for name in self.names:
            (*leading, columns), spec = self.matrices(name), self._turned(specs[name])
            widths = kind.words(columns), self.scale_bytes(name)
            for key, width in zip((name, self.scales_name(name)), widths, strict=True):
                specs[key] = dataclasses.replace(spec, shape=(*leading, width))
        return specs

    def specs_of_weights(self, specs: Specs) -> Specs:
        """The reverse."""
        specs = dict(specs)
        for name, shape in zip(self.names, self.shapes, strict=True):
            spec = specs.pop(self.scales_name(name))
            specs[name] = dataclasses.replace(self._turned(spec), shape=shape)
        return specs

    def _turned(self, spec: ShardSpec) -> ShardSpec:
        if not self.transposed or spec.sliced_dim is None:
            return spec
        return dataclasses.replace(spec, sliced_dim=3 - spec.sliced_dim)


def quantization_of(experts: nn.Module) -> Quantization | None:
    return experts.__dict__.get("quantized_as")


def shape_of_weight(experts: nn.Module, name: str) -> tuple[int, ...]:
    """Of a parameter of experts that are whole, as it is when they are not quantised."""
    if (how := quantization_of(experts)) is not None and name in how.names:
        return how.shapes[how.names.index(name)]
    return tuple(getattr(experts, name).shape)


def codes_of(experts: nn.Module, how: Quantization, name: str) -> Quantized:
    kind, codes = FORMATS[how.format], getattr(experts, name)
    scales = getattr(experts, how.scales_name(name)).view(kind.scale_dtype)
    columns = min(how.matrices(name)[2], codes.shape[2] * 32 // kind.bits)  # A slice has fewer.
    return Quantized(codes, scales, how.format, how.block, columns)


def hold_codes(experts: nn.Module, how: Quantization, name: str, stack: Quantized) -> None:
    """Puts `stack` in the place of a weight, or of other codes."""
    if (weight := getattr(experts, name)).is_floating_point():
        # It has no elements, and follows the model's casts, for `hold_weights`.
        experts.register_buffer(
            "weights_like", stack.codes.new_empty(0, dtype=weight.dtype), persistent=False
        )
    scales = stack.scales.view(torch.uint8)  # No cast of the model can round bytes.
    experts.register_parameter(name, nn.Parameter(stack.codes, requires_grad=False))
    experts.register_parameter(how.scales_name(name), nn.Parameter(scales, requires_grad=False))
    experts.__dict__["quantized_as"] = how
    show_shapes(experts)


def hold_weights(experts: Any, how: Quantization, trained: bool) -> None:
    """Gives the module ordinary parameters again."""
    for name in how.names:
        stack = codes_of(experts, how, name)
        count, rows, columns = stack.shape
        shape = (count, columns, rows) if how.transposed else (count, rows, columns)
        weight = stack.codes.new_empty(shape, dtype=experts.weights_like.dtype)
        for index, matrix in enumerate(weight.mT if how.transposed else weight):
            matrix.copy_(dequantize(stack.matrix(index), weight.dtype))
        experts.register_parameter(name, nn.Parameter(weight, trained))
        delattr(experts, how.scales_name(name))
    del experts.weights_like, experts.quantized_as


def show_shapes(experts: nn.Module) -> None:
    """PEFT sizes an adapter by this attribute, which a copy of a parameter lacks."""
    if (how := quantization_of(experts)) is not None:
        for name, shape in zip(how.names, how.shapes, strict=True):
            getattr(experts, name).ds_shape = shape


def check_stored_formats(
    model: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any
) -> None:
    """A hook before `load_state_dict`, which would find the fault only after it had copied."""
    for path, experts in model.named_modules(prefix=prefix[:-1]):
        if (how := quantization_of(experts)) is None:
            continue
        for name in how.names:
            key = f"{path}.{name}" if path else name
            if (scales := state.get(how.scales_name(key))) is not None:
                own = getattr(experts, how.scales_name(name)).shape[-1]
                if scales.shape[-1] not in (own, how.scale_bytes(name)):
                    raise ValueError(f"{key} is not stored in the model's blocks of {how.block}")
            if key not in state or scales is not None:
                continue
            tails = (other.removeprefix(key) for other in state if other.startswith(key))
            found = next(filter(None, map(_SCALES.fullmatch, tails)), None)
            stored = f"in {found[1]}, version {found[2]}" if found else "without scales"
            raise ValueError(
                f"{key} is stored {stored}, but the model holds {how.format}, version {VERSION}. "
                "Load it into a model that is quantised as the saved one was"
            )
