"""The spawn and fork launchers hand rank 0's weights back to the parent process."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher

from moe_integrations._patching import patch
from moe_integrations.parallel.state import full_state_dict


class GatheringLauncher(_MultiProcessingLauncher):
    """Hands back every expert, not only rank 0's."""

    def _collect_rank_zero_results(self, trainer: pl.Trainer, results: Any) -> Any:
        state = full_state_dict(trainer.lightning_module)
        with patch(trainer.lightning_module, state_dict=lambda: state):
            return super()._collect_rank_zero_results(trainer, results)
