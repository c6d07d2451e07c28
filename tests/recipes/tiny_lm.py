"""A few steps of the `lm` recipe, on ranks that are running already."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from moe_recipes.lm.module import LanguageModel
from moe_recipes.train import compose_recipe
from moe_recipes.training.run import strategy_for

SIZES = ["model.dim=16", "model.heads=2", "model.layers=1", "model.hidden_dim=8"]
SIZES += ["model.num_experts=4", "data.context=8", "data.batch_size=4"]


def fitted(*overrides, steps=3, kind=LanguageModel):
    config = compose_recipe([*SIZES, *overrides])
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy_for(config),
        plugins=TorchElasticEnvironment(),
        max_steps=steps,
        limit_val_batches=0,
        barebones=True,
    )
    torch.manual_seed(0)
    trainer.fit(model := kind(config))
    return model
