"""The recipe: load the model, train it on text or chats, and save a folder that loads again."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from moe_integrations import dequantize_experts
from moe_recipes.corpus.chats import PADDING, Chats, load_chats, padded
from moe_recipes.corpus.conversations import holds_conversations
from moe_recipes.corpus.module import NextTokenModule, cross_entropy
from moe_recipes.corpus.tokenizer import PretrainedTokenizer
from moe_recipes.corpus.windows import IGNORED, load_windows
from moe_recipes.files import writing
from moe_recipes.finetune.config import FinetuneConfig
from moe_recipes.finetune.lora import check_lora, leave_frozen_out_of_state, save_adapter
from moe_recipes.finetune.model import dtypes_of, load_model, read_config, save_as, source_of
from moe_recipes.training.batches import EpochSampler, StepSampler


class FineTuning(NextTokenModule):
    config: FinetuneConfig
    tokenizer: PretrainedTokenizer
    validates_first = True

    def __init__(self, config: FinetuneConfig) -> None:
        transformers.logging.disable_progress_bar()
        if config.accelerator.backend != "auto":
            raise ValueError("accelerator.backend is set, but finetune takes only auto")
        check_lora(config.model.lora)
        pretrained, upcycling = read_config(config.model, config.data.context)
        _, self.saved_dtype = dtypes_of(config.model, pretrained)
        self.is_upcycled = upcycling is not None
        if self.is_upcycled and config.model.lora.rank and config.layout.fsdp:
            raise ValueError(
                "layout=fsdp cannot merge LoRA's adapters into a model that it upcycles"
            )
        super().__init__(config, config.data, PretrainedTokenizer(config.model.name))
        config.trainer.count_steps(len(self.train_set) / config.data.batch_size)
        self.model = load_model(config.model, pretrained, upcycling, config.sharding()).train()
        if config.model.lora.rank:
            leave_frozen_out_of_state(self)
        if config.trainer.activation_checkpointing:
            self.model.activation_checkpointing_enable()
        # The strategy adds the balance loss of an upcycled model. A sparse one brings its own.
        self.balance_weight = getattr(pretrained, "router_aux_loss_coef", 0)

    def load_examples(self, data: Any) -> None:
        by_epochs = self.config.trainer.epochs is not None
        if holds_conversations(data):
            self.train_set, self.val_set, self.figures = load_chats(data, self.tokenizer)
            self.tokens_per_example, self.collate = self.train_set.mean_length(), padded
            self.sampler = EpochSampler
        else:
            stride = data.context if by_epochs else 1
            self.train_set, self.val_set = load_windows(data, self.tokenizer, stride)
            self.sampler = EpochSampler if by_epochs else StepSampler

    def forward(self, batch: tuple[Tensor, Tensor], **options: Any) -> tuple[Tensor, Any]:
        """The mean loss of the targets, and the model's output."""
        inputs, targets = batch
        if isinstance(self.train_set, Chats):
            # Logits are the largest tensor of a step, and a prompt needs none.
            first = int((targets != IGNORED).any(0).int().argmax())
            # Given a count, transformers slices, and torch then copies a frozen head for each row.
            kept = torch.arange(first, targets.shape[1], device=self.device)
            targets = targets[:, first:]
            options |= {"attention_mask": inputs != PADDING, "logits_to_keep": kept}
        output = self.model(input_ids=inputs.clamp(min=0), use_cache=False, **options)
        return cross_entropy(output.logits[:, -targets.shape[1] :], targets), output

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss, output = self(batch, **{"output_router_logits": True} if self.balance_weight else {})
        self.log("loss", loss, batch_size=(counted := _count(batch[1])))
        # The strategy takes a mean over rows, and a step's loss is the mean over its targets.
        loss = loss * (counted / len(batch[1]) / self._targets_a_row())
        if not self.balance_weight:
            return loss
        self.log("aux_loss", aux_loss := self.balance_weight * getattr(output, "aux_loss", 0))
        return loss + aux_loss

    def _targets_a_row(self) -> float:
        """In this step, over all ranks and passes."""
        examples = self.step_sampler().of_step(self.global_step)
        return sum(_count(self.train_set[index][1]) for index in examples) / len(examples)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("val_loss", self(batch)[0], batch_size=_count(batch[1]))

    def token_ids(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return batch[0] if isinstance(self.train_set, Chats) else super().token_ids(batch)

    def describe(self) -> dict[str, Any]:
        config = self.model.config.to_json_string(use_diff=False)
        base = source_of(self.config.model.name)
        return super().describe() | {"transformers_config": config, "base_model": base}

    def on_train_end(self) -> None:
        """Collective. It saves here, where a signal still waits."""
        if self.global_step == self.trainer.max_steps:
            with writing(folder := Path(self.config.output_dir, "model")):
                self._save_model(folder)
                if self.trainer.is_global_zero:
                    self.tokenizer.own.save_pretrained(folder)

    def _save_model(self, folder: Path) -> None:
        if self.config.model.lora.rank and self.is_upcycled:
            if self.config.model.quantize:
                dequantize_experts(self.model)
            self.model = self.model.merge_and_unload()  # No folder holds the adapter's base.
        elif self.config.model.lora.rank:
            save_adapter(self.model, folder)
            return
        save_as(self.model, folder, self.saved_dtype)


def _count(targets: Tensor) -> int:
    return int((targets != IGNORED).sum())
