"""A trainer's checkpoints. They hold the files of one process, whatever the layout."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from moe_integrations._patching import patch
from moe_integrations._toolkit.layers import MoE, layers_in
from moe_integrations._toolkit.ranks import failing_together
from moe_integrations._toolkit.training import (
    full_optimizer_state,
    full_state_dict,
    model_state,
    own_optimizer_state,
    own_state_dict,
)
from moe_integrations.huggingface.load import load_twin
from moe_integrations.huggingface.trainer.sharding import Sharding


class Checkpoints(Sharding):
    lr_scheduler: Any

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict is None and not hasattr(self.model, "save_pretrained"):
            state_dict = full_state_dict(self.model)
        # With this, every rank calls `save_pretrained`, which gathers the experts.
        with patch(self, is_distributed_loading_by_transformers=True):
            super()._save(output_dir, state_dict)
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        full = full_optimizer_state(self.model, self.optimizer.optimizer)
        for group, names in zip(full.get("param_groups", ()), self._names(), strict=False):
            group["param_names"] = names
        with failing_together(None), patch(self.optimizer, state_dict=lambda: full):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, OPTIMIZER_NAME).is_file():
            return
        with failing_together(None):
            # Mapped, so that a rank reads only its own part.
            full = torch.load(Path(checkpoint, OPTIMIZER_NAME), "cpu", weights_only=True, mmap=True)
            schedule = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            full, schedule = _regrouped(full, schedule, self._names())
        self.optimizer.load_state_dict(own_optimizer_state(self.model, self.optimizer, full))
        self.lr_scheduler.load_state_dict(schedule)

    def _names(self) -> list[list[str]]:
        """Of the parameters in each of the optimizer's groups."""
        names = {id(tensor): name for name, tensor in reversed(model_state(self.model).items())}
        return [[names[id(p)] for p in group["params"]] for group in self.optimizer.param_groups]

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._load_weights(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        self._load_weights(Path(self.state.best_model_checkpoint or ""))

    def _load_weights(self, folder: Path) -> None:
        model = self.model
        model_state(model)  # It makes FSDP2 put its shards back.
        if getattr(model, "peft_config", None):
            if isinstance(model, PreTrainedModel):  # From an adapter's folder; Trainer knows none.
                _load_adapter(folder, model)
            else:
                super()._load_from_checkpoint(str(folder))
            return
        if isinstance(model, PreTrainedModel) and not layers_in(model, MoE):
            # Its files may have other names and shapes, which only `from_pretrained` converts.
            state = load_twin(folder, model, self.layout_options).state_dict()
        else:
            with failing_together(None):
                state = _read_weights(folder, model)
        model.load_state_dict(own_state_dict(model, state), strict=False)


def _load_adapter(folder: Path, model: PreTrainedModel) -> None:
    from peft import load_peft_weights, set_peft_model_state_dict

    with failing_together(None):
        stored = load_peft_weights(str(folder), "cpu")
    weights = {name.removeprefix("base_model.model."): t for name, t in stored.items()}
    set_peft_model_state_dict(model, weights, model.active_adapters()[0])


def _read_weights(folder: Path, model: nn.Module) -> dict[str, Any]:
    files = {SAFE_WEIGHTS_NAME}
    if (index := folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
        files = set(json.loads(index.read_bytes())["weight_map"].values())
    stored = {name: t for file in files for name, t in load_file(folder / file).items()}
    own = model_state(model)
    found = {id(own[name]) for name in own.keys() & stored}  # Tied weights are stored once.
    if missing := [name for name, tensor in own.items() if id(tensor) not in found]:
        raise ValueError(f"{str(folder)!r} has no {missing[0]}; it is of another model")
    return stored


def _regrouped(
    full: dict[str, Any], schedule: dict[str, Any], names: list[list[str]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The states of an optimizer and its scheduler, for groups that hold these parameters.

    Under FSDP2, Trainer splits its groups by device mesh, so they depend on the layout.
    """
    groups = full["param_groups"]
    if "param_names" not in groups[0]:  # The stock Trainer wrote it.
        return full, schedule
    saved = {
        name: (number, index)
        for number, group in enumerate(groups)
        for name, index in zip(group.pop("param_names"), group["params"], strict=True)
    }
    every = [name for own in names for name in own]
    if missing := [name for name in every if name not in saved]:
        raise ValueError(f"The checkpoint's optimizer did not train {missing[0]}")
    indices = {name: index for index, name in enumerate(every)}
    state = {
        i: full["state"][saved[n][1]] for n, i in indices.items() if saved[n][1] in full["state"]
    }
    sources = [saved[own[0]][0] if own else -1 for own in names]
    own_groups = [
        groups[source] | {"params": [indices[name] for name in own]}
        for source, own in zip(sources, names, strict=True)
    ]
    by_group = {
        key: [values[source] for source in sources]
        for key, values in schedule.items()
        if key.endswith(("_lr", "_lrs", "lr_lambdas")) and isinstance(values, list)
    }
    return full | {"state": state, "param_groups": own_groups}, schedule | by_group
