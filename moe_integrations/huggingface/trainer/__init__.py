"""transformers' `Trainer`, and its subclasses in TRL, with sharded experts."""

from typing import Any, TypeVar

from moe_integrations._checks import check_choice, check_int
from moe_integrations._toolkit.layers import LayoutOptions

TrainerClass = TypeVar("TrainerClass", bound=type)


def moe_trainer(
    trainer_class: TrainerClass, *, fsdp: bool = False, rebalance_every: int = 0, **layout: Any
) -> TrainerClass:
    """A subclass of `trainer_class` that spreads the model's experts over the ranks.

    It takes the same arguments. The model may be whole or sharded, or a name where `trainer_class`
    takes one. Every method that trains, evaluates, saves or loads is a collective.

    Args:
        trainer_class: `Trainer` or a subclass, such as TRL's `SFTTrainer` or `DPOTrainer`.
        fsdp: FSDP2 for the dense weights and the experts' replicas, as `args.fsdp` also asks.
        rebalance_every: above 0, it calls `rebalance_experts` after every so many optimizer steps.
        layout: options of `shard_experts`, but no mesh. By default a sharded model keeps its own.
    """
    from transformers import Trainer  # Slow to import, and it needs accelerate.

    from moe_integrations.huggingface.trainer.checkpoints import Checkpoints
    from moe_integrations.huggingface.trainer.sharding import Options, loading_sharded
    from moe_integrations.huggingface.trainer.steps import Steps

    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise TypeError(f"trainer_class is {trainer_class!r}; it must be Trainer or a subclass")
    check_choice("fsdp", fsdp, [False, True])
    check_int("rebalance_every", rebalance_every, 0)
    LayoutOptions(**layout)

    # Ours go between the given class and Trainer, where its calls to `super()` reach them.
    bases: Any = () if trainer_class is Trainer else (trainer_class,)

    class MoETrainer(*bases, Steps, Checkpoints):  # type: ignore[misc]
        moe_options = Options(layout, fsdp, rebalance_every)

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            with loading_sharded(self):
                super().__init__(*args, **kwargs)
            self._shard(self.model)  # Again, since TRL has replaced its `forward` by now.

        def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
            if self._evaluating:
                return self._evaluation_loss(super().compute_loss, *args, **kwargs)
            return super().compute_loss(*args, **kwargs)

    MoETrainer.__name__ = MoETrainer.__qualname__ = f"MoE{trainer_class.__name__}"
    return MoETrainer  # type: ignore[return-value]
