"""Quantised experts in a transformers model, and the folder that `save_pretrained` makes of it."""

import copy
import functools
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moe_backends.quantized import FORMATS, check_block, empty_quantized
from moe_integrations._patching import Around, Stock, patch
from moe_integrations._toolkit.layers import (
    VERSION,
    Matrices,
    hold_codes,
    layers_in,
    matrices_in,
    quantization_of,
    settle,
    show_shapes,
)
from moe_integrations.huggingface.experts import is_experts, names_of
from moe_integrations.huggingface.layer import IMPLEMENTATION, layer_of

METHOD = "moe_integrations"  # The `quant_method` in config.json.


def find_matrices(model: nn.Module) -> dict[str, Matrices]:
    modules: dict[str, Any] = layers_in(model, nn.Module)
    return {
        path: Matrices(module, tuple(names_of(module)[:2]), module.is_transposed, layer_of(module))
        for path, module in modules.items()
        if is_experts(module)
    }


def describe_in_configs(model: nn.Module) -> None:
    """Quantised experts run on our kernels only, and are saved under their parameters' names."""
    for experts, *_ in find_matrices(model).values():
        if quantization_of(experts):
            require_our_kernels(experts)
    if any(quantization_of(matrices.experts) for matrices in matrices_in(model).values()):
        _describe_at_each_save()
    for part in layers_in(model, PreTrainedModel).values():
        each = [quantization_of(matrices.experts) for matrices in matrices_in(part).values()]
        if how := next(filter(None, each), None):
            plain = [number for number, one in enumerate(each) if one is None]
            if stored_method(part.config) in (None, METHOD):  # Another's is of the dense weights.
                described = CodesConfig(how.format, how.block, plain)
                part.config.quantization_config = described.to_dict()
            if find_matrices(part):
                part.config._experts_implementation = IMPLEMENTATION
            vars(part)["_weight_conversions"] = []
        elif each and stored_method(part.config) == METHOD:
            del part.config.quantization_config
        if each and not how and vars(part).get("_weight_conversions") == []:
            del part._weight_conversions


def describe_for_saving(model: PreTrainedModel) -> None:
    """A part may have changed form alone, or another model that has the same config."""
    each = filter(None, (quantization_of(m.experts) for m in matrices_in(model).values()))
    formats = sorted({f"{how.format} in blocks of {how.block}" for how in each})
    if formats and (method := stored_method(model.config)) not in (None, METHOD):
        formats.append(method)
    if len(formats) > 1:
        raise ValueError(f"The model holds {formats}, but config.json can name only one format")
    describe_in_configs(model)


@functools.cache
def _describe_at_each_save() -> None:
    def save(model: PreTrainedModel, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        describe_for_saving(model)
        return stock(*args, **kwargs)

    patch(PreTrainedModel, save_pretrained=Around(save))


def stored_method(config: Any) -> str | None:
    return dict(getattr(config, "quantization_config", None) or {}).get("quant_method")


def require_our_kernels(experts: Any) -> None:
    experts.config._experts_implementation = IMPLEMENTATION
    if "guard_of_implementation" not in vars(experts):
        experts.guard_of_implementation = experts.register_forward_pre_hook(
            _check_implementation
        ).id


def _check_implementation(experts: Any, _: object) -> None:
    name = experts.config._experts_implementation
    if name != IMPLEMENTATION and quantization_of(experts):
        raise ValueError(
            f"experts_implementation is {name!r}; quantised experts need {IMPLEMENTATION!r}"
        )


@register_quantization_config(METHOD)
class CodesConfig(QuantizationConfigMixin):
    """`plain_layers` are the places, among the model's modules of experts, of those in floats."""

    def __init__(
        self,
        format: str,
        block: int,
        plain_layers: list[int],
        version: int = VERSION,
        **_: object,
    ) -> None:
        if version != VERSION or format not in FORMATS:
            raise ValueError(
                f"The experts are stored in {format}, version {version}; this release reads "
                f"version {VERSION} of {list(FORMATS)}"
            )
        check_block(format, block)
        vars(self).update(quant_method=METHOD, version=version, format=format, block=block)
        self.plain_layers = plain_layers


@register_quantizer(METHOD)
class CodesLoader(HfQuantizer):
    """Has transformers' own `from_pretrained` read a folder that a quantised model has saved."""

    requires_calibration = True  # So it refuses any other folder.
    is_trainable = True
    quantization_config: Any

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(self, model: Any, dtype: Any = None, **_: Any) -> None:
        stored = self.quantization_config
        for number, matrices in enumerate(matrices_in(model).values()):
            how = matrices.quantization(stored.format, stored.block)
            for name in () if number in stored.plain_layers else how.names:
                device = getattr(matrices.experts, name).device
                empty = empty_quantized(how.matrices(name), how.format, how.block, device)
                hold_codes(matrices.experts, how, name, empty)
        describe_in_configs(model)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """Codes are stored as they are held, so nothing may transpose or join them."""
        names = [f"{path}.{name}" for path, m in matrices_in(model).items() for name in m.names]

        def converts_codes(step: Any) -> bool:
            matches = map(copy.deepcopy(step).rename_source_key, names)
            return isinstance(step, WeightConverter) and any(pattern for _, pattern in matches)

        return [step for step in weight_conversions if not converts_codes(step)]

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        """From here on it is a model like one that `quantize_experts` has changed."""
        del model.hf_quantizer
        for path, (experts, *_) in (found := matrices_in(model)).items():
            how = quantization_of(experts)
            for name in (*map(how.scales_name, how.names), *how.names) if how else ():
                if not hasattr(getattr(experts, name), "_is_hf_initialized"):
                    raise ValueError(f"The files have no {path}.{name}")
            show_shapes(experts)
        settle(model, found)
