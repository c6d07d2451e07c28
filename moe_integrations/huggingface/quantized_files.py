"""Reads a model's experts into codes, a tensor at a time: from floats, MXFP4 or block FP8."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading as loading

from moe_backends.quantized import FORMATS, LEAST_BLOCK, Quantized, as_words, quantize
from moe_integrations._patching import Stock
from moe_integrations._toolkit.layers import (
    Matrices,
    Shard,
    hold_codes,
    matrices_in,
    require_finite,
    settle,
)
from moe_integrations.huggingface.files import keep_own, opened, sources_of
from moe_integrations.huggingface.quantized import METHOD, stored_method

_DEQUANTIZED = "Give a quantization_config with dequantize=True, and transformers reads it"
_MOST_SCALE_BITS = 1  # For each weight.


@dataclasses.dataclass
class CodeReader:
    """`format` is what the caller wants. If the files are `published` in a format, it is that."""

    format: str | None
    published: bool = False
    tile: tuple[int, int] = (1, LEAST_BLOCK)  # The rows and columns that share a published scale.

    def take_over(self, stock: Stock, config: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        """transformers' `get_hf_quantizer`, which would blow the published formats up."""
        holder = config if stored_method(config) else config.get_text_config(decoder=True)
        method, stored = stored_method(holder), dict(vars(holder).get("quantization_config") or {})
        found = stored.get("format") if method == METHOD else method
        if self.format and (given is not None or found not in (None, self.format)):
            what = "a quantization_config is given" if given else f"the model is in {found} already"
            raise ValueError(f"quantize is {self.format!r}, but {what}")
        rows, columns = stored.get("weight_block_size") or self.tile
        in_blocks = method == "fp8" and stored.get("weight_block_size") and columns >= LEAST_BLOCK
        if given is None and (method == "mxfp4" or (in_blocks and columns.bit_count() == 1)):
            self.format, self.published, self.tile = method, True, (rows, columns)
            del holder.quantization_config
        elif method == METHOD:
            self.format = None  # `CodesLoader` reads it.
        elif self.format and method:
            raise ValueError(
                f"quantize is {method!r}, but the model has blocks that we cannot read"
            )
        return stock(config, given, *args, **kwargs)

    def sized_as_codes(self, stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
        """For transformers' functions that plan a model's memory, before its weights are read."""
        with contextlib.ExitStack() as sized:
            for experts, names, *_ in matrices_in(model).values() if self.format else ():
                bits = FORMATS[self.format or ""].bits + _MOST_SCALE_BITS
                for name in names:
                    weight = getattr(experts, name)
                    sized.callback(setattr, experts, name, weight)
                    setattr(experts, name, _meta_bytes(weight.numel() * bits // 8))
            return stock(model, *args, **kwargs)

    def load(self, load_rest: Callable[..., Any], model: Any, files: Any, config: Any) -> Any:
        """As `_load_pretrained_model`. `load_rest` is given all but the experts' codes."""
        if not (found := matrices_in(model)):
            raise ValueError(f"{type(model).__name__} has no experts that can be quantised")
        if "disk" in (config.device_map or {}).values():
            raise ValueError("device_map puts weights on the disk, where quantised ones cannot run")
        # The pages of a mapped file would stay in the process's memory.
        with opened(files, functools.partial(safe_open, backend="pread")) as stored:
            scales = self._take_scales(stored)
            sources = sources_of(model, stored, config.weight_mapping or [])
            coded = {}
            for path, matrices in found.items():
                targets = [f"{path}.{name}" for name in matrices.names]
                keys = [k for (name, _), some in sources.items() if name in targets for k in some]
                if not self.published or any(key in scales for key in keys):
                    coded[path] = {key: stored.pop(key) for key in keys}
            for key in scales.keys() & stored.keys():
                stored[key] = _Dequantized(stored[key], scales[key], self)
            info, offloaded = load_rest(model, stored, files, config)
            for path, tensors in coded.items():
                for name in found[path].names:
                    stacked = _Stacked(model, f"{path}.{name}", found[path], sources, config)
                    self._read(stacked, name, tensors, scales)
                    info.missing_keys.discard(stacked.target)
        settle(model, {path: found[path] for path in coded})
        return info, offloaded

    def _take_scales(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Leaves each published weight under its own name, and returns its scales by that."""
        scales = {}
        for key in list(stored) if self.published else ():
            if self.format == "mxfp4" and key.endswith("_blocks"):
                stored[weight := key.removesuffix("_blocks")] = stored.pop(key)
                partner = f"{weight}_scales"
            elif self.format == "fp8" and key in stored and stored[key].get_dtype() == "F8_E4M3":
                weight, partner = key, f"{key}_scale_inv"
            else:
                continue
            if partner not in stored:
                raise ValueError(f"The files have {key}, but no {partner}. {_DEQUANTIZED}")
            scales[weight] = stored.pop(partner)
        return scales

    def scales_by_row(self, scales: Tensor, rows: int) -> Tensor:
        """Published scales -> [..., rows, blocks]. A byte is an exponent."""
        assert self.format is not None
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        scales = scales.to(FORMATS[self.format].scale_dtype)
        return scales.repeat_interleave(self.tile[0], -2)[..., :rows, :]

    def _read(
        self, stacked: "_Stacked", name: str, stored: dict[str, Any], scales: dict[str, Any]
    ) -> None:
        assert self.format is not None
        matrices, target = stacked.matrices, stacked.target
        how = matrices.quantization(self.format, self.tile[1] if self.published else None)
        how.check_slices(stacked.shard.slices)
        _, rows, columns = how.matrices(name)
        if not self.published:
            weight = stacked.read(
                stored, lambda _, tensor: tensor, how.shapes[how.names.index(name)]
            )
            if (dtype := getattr(matrices.experts, name).dtype).itemsize < 4:
                weight = weight.to(dtype)  # As if the model had been loaded first.
            require_finite(target, weight)
            stack = quantize(weight.mT if how.transposed else weight, how.format)
        else:
            if not scales.keys() >= set(stacked.keys) or (how.transposed and how.format == "fp8"):
                raise ValueError(f"{target} is in a layout that we cannot read. {_DEQUANTIZED}")
            width = columns * FORMATS[how.format].bits // 8
            codes = stacked.read(stored, lambda _, t: _as_bytes(t), (0, rows, width))
            heights = {k: stored[k].get_shape()[1 if how.format == "mxfp4" else -2] for k in stored}
            factors = stacked.read(
                scales,
                lambda key, tensor: self.scales_by_row(tensor, heights[key]),
                (0, rows, -(-columns // how.block)),
            )
            require_finite(f"The scales of {target}", factors)
            if how.format == "fp8" and any((matrix | 0x80).amax() == 0xFF for matrix in codes):
                raise ValueError(f"{target} has values that are not finite")
            stack = Quantized(as_words(codes), factors.contiguous(), how.format, how.block, columns)
        hold_codes(matrices.experts, how, name, stack)
        for key in (name, how.scales_name(name)):
            parameter = getattr(matrices.experts, key)
            if matrices.layer is not None and stacked.shard.slices > 1:
                spec = how.specs_of_codes(matrices.layer.specs)[key]
                parameter.data = spec.slice_of_slots(parameter.data, stacked.shard)
            parameter._is_hf_initialized = True


def _meta_bytes(count: int) -> Tensor:
    return torch.nn.Parameter(torch.empty(count, dtype=torch.uint8, device="meta"), False)


def _as_bytes(codes: Tensor) -> Tensor:
    """MXFP4's bytes are stored block by block."""
    return (codes.flatten(-2) if codes.ndim == 4 else codes).view(torch.uint8)


class _Stacked:
    """Joins stored tensors into this rank's experts of one parameter, as transformers would."""

    def __init__(
        self, model: Any, target: str, matrices: Matrices, sources: dict[Any, Any], config: Any
    ) -> None:
        self.model, self.target, self.matrices, self.config = model, target, matrices, config
        self.by_pattern = {how: keys for (name, how), keys in sources.items() if name == target}
        self.keys = [key for keys in self.by_pattern.values() for key in keys]
        if not self.keys:
            raise ValueError(f"The files have no {target}")
        layer, first = matrices.layer, getattr(matrices.experts, matrices.names[0])
        self.total = layer.num_experts if layer else len(first)
        self.shard = layer.shard if layer else Shard(range(self.total))

    def read(
        self, stored: dict[str, Any], prepare: Callable[[str, Tensor], Tensor], shape: Any
    ) -> Tensor:
        """Each expert must come out as `shape[1:]`."""
        steps = [
            s for s in self.config.weight_mapping or () if isinstance(s, loading.WeightConverter)
        ]
        matching = (step for step in steps if self.by_pattern.keys() & step.source_patterns)
        converter: Any = copy.deepcopy(next(matching, None))
        device = loading.get_device(self.config.device_map or {"": "cpu"}, self.target, True)
        for pattern, keys in self.by_pattern.items():
            own = {key: stored[key] for key in keys}
            if not self.shard.is_whole:
                keep_own(own, keys, self.shard, self.total)
            for key in filter(own.__contains__, keys):
                tensor = prepare(key, own[key][...].to(device))
                if converter is not None:
                    converter.add_tensor(self.target, key, pattern, tensor)
        if converter is not None:
            converted = converter.convert(self.target, model=self.model, config=self.model.config)
            tensor = converted[self.target]
        if tensor.shape != (wanted := (len(self.shard.experts), *shape[1:])):
            raise ValueError(
                f"The files give {self.target} a tensor of shape {list(tensor.shape)}; "
                f"the model needs {list(wanted)}"
            )
        return tensor


class _Dequantized:
    """A dense weight in block FP8. It is read when transformers indexes it."""

    def __init__(self, codes: Any, scales: Any, reader: CodeReader) -> None:
        self.codes, self.scales, self.reader = codes, scales, reader

    def __getitem__(self, index: Any) -> Tensor:
        weight = self.codes[...].float()
        scales = self.reader.scales_by_row(self.scales[...], weight.shape[-2])
        by_column = scales.repeat_interleave(self.reader.tile[1], -1)[..., : weight.shape[-1]]
        return weight.mul_(by_column)[index]
