"""A user's script: `script.py folder=DIR [start=METHOD] [seed=N] [fail=true]`, through Hydra."""

import os
import sys
from pathlib import Path

import hydra
import torch
from hydra.core.config_store import ConfigStore

from moe_integrations import full_state_dict
from tests.lightning.modules import UNEVEN, Module, loader, trainer_for


class Launched(Module):
    fail = False

    def train_dataloader(self):
        return loader(UNEVEN[:2], self.global_rank)

    def on_train_batch_start(self, batch, index):
        if self.fail:
            sys.stdout.write(f"process {os.getpid()}\n")
            sys.stdout.flush()
        if self.fail and (self.global_rank, index) == (1, 1):
            raise KeyError("a bug of the user's")


@hydra.main(None, "script", version_base="1.3")
def main(options):
    module = Launched(options.seed)
    module.fail = options.fail
    trainer = trainer_for(2, {"start_method": options.start})
    trainer.fit(module)
    if state := full_state_dict(module):
        torch.save(state, Path(options.folder, f"{options.seed}.pt"))


if __name__ == "__main__":
    ConfigStore.instance().store(
        "script", {"folder": ".", "start": "popen", "seed": 0, "fail": False}
    )
    main()
