"""LoRA on a model's attention and experts, with PEFT."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from moe_integrations import MoE
from moe_integrations._patching import patch
from moe_integrations.collectives.groups import failing_together
from moe_integrations.experts.builtin import RoutedExperts
from moe_integrations.experts.quantization import quantization_of
from moe_integrations.huggingface.experts import is_experts
from moe_recipes.finetune.config import LoraConfig


def check_lora(options: LoraConfig) -> None:
    if options.rank is None:
        if options.alpha is not None:
            raise ValueError("model.lora.alpha is set, which needs model.lora.rank")
    elif not find_spec("peft"):
        raise ValueError("LoRA needs peft; install this package's `transformers` extra")


def with_adapters(model: Any, options: LoraConfig, new_routers: bool) -> Any:
    """All else is frozen, except routers that upcycling has only just drawn."""
    import peft

    linears, matrices = set(), set()
    for name, module in model.named_modules():
        parent, own = f".{name}".split(".")[-2:]
        if isinstance(module, nn.Linear) and ("attn" in parent or "attention" in parent):
            linears.add(f"{parent}.{own}")
        elif is_experts(module) or isinstance(module, RoutedExperts):
            stacks = [key for key, p in module.named_parameters() if p.ndim == 3]
            how = quantization_of(module)
            matrices |= {f"{own}.{key}" for key in (how.names if how else stacks)}
    assert options.rank is not None
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.rank,
        lora_alpha=options.alpha or 2 * options.rank,  # type: ignore[arg-type]
        target_modules=sorted(linears),
        target_parameters=sorted(matrices),
    )
    adapted = peft.get_peft_model(model, config)
    for layer in model.modules() if new_routers else ():
        if isinstance(layer, MoE):
            layer.router.float().requires_grad_()
    return adapted


def save_adapter(model: Any, folder: Path) -> None:
    """Collective. In PEFT's files, without its blank model card."""
    with failing_together(None), patch(model, create_or_update_model_card=lambda _: None):
        writes = dist.get_rank() == 0
        model.save_pretrained(folder, save_embedding_layers=False, is_main_process=writes)


def leave_frozen_out_of_state(module: nn.Module) -> None:
    """A checkpoint then holds only what trains. The rest is read from `model.name` again."""
    parameters = module.named_parameters(remove_duplicate=False)
    frozen = {name for name, parameter in parameters if not parameter.requires_grad}

    def drop(_: object, state: dict[str, Any], prefix: str, __: object) -> None:
        for name in frozen:
            state.pop(prefix + name, None)

    def excuse(_: object, keys: Any) -> None:
        keys.missing_keys[:] = [name for name in keys.missing_keys if name not in frozen]

    module.register_state_dict_post_hook(drop)
    module.register_load_state_dict_post_hook(excuse)
