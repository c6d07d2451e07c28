"""Expert parallelism for Lightning: `Trainer(strategy=MoEStrategy())`, or `strategy="moe"`."""

from moe_integrations.lightning.strategy import MoEStrategy

__all__ = ["MoEStrategy"]
