"""Checkpoints that do not know their layout: what N ranks saved, M ranks or one process open."""

from moe_integrations.checkpoint.load import load_checkpoint
from moe_integrations.checkpoint.save import save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
