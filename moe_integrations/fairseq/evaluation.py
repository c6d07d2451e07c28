"""fairseq-generate, -eval-lm and -validate on several ranks, each with its own experts only.

The first two have no way to join the ranks' results. So each rank runs the command as one process
would, over all the data, and the ranks take turns at the step that runs the model.
"""

import contextlib
import importlib
import inspect
import itertools
import os
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils, models, utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.distributed import utils as distributed_utils
from fairseq.logging import progress_bar
from fairseq.sequence_scorer import SequenceScorer
from torch import nn

from moe_integrations._patching import Around, StandIn, Stock, patch
from moe_integrations._toolkit.ranks import from_every_rank, rank_in, size_of
from moe_integrations._toolkit.training import materialize, serve_experts, shard_experts
from moe_integrations.fairseq.compat import load_plain_data
from moe_integrations.fairseq.layer import config_of, moe_layers


def _command_of(file: str | None) -> str | None:
    """A command's module may be running as `__main__`."""
    path = Path(file or "")
    return path.stem if path.parent.name == "fairseq_cli" else None


def for_ranks(main: Stock) -> Stock:
    """What each of several ranks runs in place of a command's `main`."""
    command = _command_of(inspect.getfile(main)) if inspect.isfunction(main) else None
    return {"eval_lm": _eval_lm, "validate": _validate}.get(command or "", main)


def let_generate_start_ranks() -> None:
    """fairseq-generate starts none, and translates only the share of rank 0."""
    for module in map(sys.modules.get, ("fairseq_cli.generate", "__main__")):
        if _command_of(getattr(module, "__file__", None)) == "generate" and hasattr(module, "main"):
            patch(module, main=Around(_start_generating))


def _start_generating(stock: Stock, args: Any) -> Any:
    # With --distributed-rank alone, a script runs the shares as separate commands.
    apart = any(word.startswith("--distributed-rank") for word in sys.argv)
    apart = apart and not getattr(args, "distributed_init_method", None)
    if getattr(args, "distributed_world_size", 1) == 1 or apart:
        return stock(args)
    return distributed_utils.call_main(convert_namespace_to_omegaconf(args), _generate)


def _main_of(command: str) -> Stock:
    return importlib.import_module(f"fairseq_cli.{command}").main


def _generate(cfg: Any) -> None:
    def step(task: Any, stock: Stock, generator: Any, ensemble: Any, _: Any, **__: Any) -> Any:
        def translate(batch: dict[str, Any]) -> Any:
            size = cfg.generation.prefix_size
            prefix = batch["target"][:, :size] if size > 0 else None
            constraints = batch.get("constraints")
            return stock(generator, ensemble, batch, prefix_tokens=prefix, constraints=constraints)

        return turns.result(translate)

    with _sharding(inference_step=Around(step)) as loaded, _in_turns(cfg, loaded) as turns:
        _main_of("generate")(cfg)


def _eval_lm(cfg: Any) -> None:
    def step(_: object, stock: Stock, ensemble: Any, __: Any) -> Any:
        return turns.result(lambda batch: stock(ensemble, batch))

    scoring = patch(SequenceScorer, generate=Around(step))
    with scoring, _sharding() as loaded, _in_turns(cfg, loaded) as turns:
        _main_of("eval_lm")(cfg)


def _validate(cfg: Any, **kwargs: Any) -> None:
    def step(_: object, stock: Stock, batch: Any, *others: Any) -> Any:
        with serve_experts(loaded):  # A rank with no data left gets an empty batch.
            return stock(batch, *others) if batch else (0, 0, {})

    with _sharding(valid_step=Around(step)) as loaded:
        _main_of("validate")(cfg, **kwargs)


@contextlib.contextmanager
def _sharding(**task_methods: Around) -> Iterator[nn.ModuleList]:
    """Yields the models that are loaded inside. Each is sharded before it gets its weights."""
    loaded = nn.ModuleList()

    def build(stock: Stock, *args: Any, **kwargs: Any) -> nn.Module:
        if moe_layers(model := stock(*args, **kwargs)) and size_of(None) > 1:
            layout = shard_experts(model, **_layout_of_training(model))
            materialize(model, torch.device("cpu"), layout.group("all"))
        return model

    def load(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        with patch(models, build_model=Around(build)):
            ensemble, saved_cfg, task = stock(*args, **kwargs)
        loaded.extend(ensemble)
        patch(task, **task_methods)
        return ensemble, saved_cfg, task

    reader = StandIn(torch, load=_map_file)
    with patch(checkpoint_utils, load_model_ensemble_and_task=Around(load), torch=reader):
        yield loaded


def _layout_of_training(model: nn.Module) -> dict[str, Any]:
    """Its sizes if these ranks allow them, since "auto" would stay within one host."""
    config = config_of(model)
    owners, slices = config.moe_expert_parallel, config.moe_expert_slices
    fits = size_of(None) % ((owners or 1) * slices) == 0
    return {"expert_parallel": owners or "auto", "expert_slices": slices} if fits else {}


def _map_file(file: Any, **options: Any) -> Any:
    """So that a rank reads only the experts that it keeps."""
    return load_plain_data(file.name, **options, mmap=zipfile.is_zipfile(file.name))


class _Turns:
    """All batches, in rounds of one for each rank."""

    def __init__(self, ensemble: nn.Module) -> None:
        self._ensemble = ensemble
        self._round: list[Any] = []
        self._results: list[Any] = []
        self._place = 0

    def over(self, batches: Any) -> Iterable[Any]:
        self._batches = batches
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        real = (batch for batch in self._batches if "net_input" in batch)
        while batches := list(itertools.islice(real, size_of(None))):
            self._round, self._results = batches, []
            for place, batch in enumerate(batches):
                self._place = place
                yield batch

    def result(self, compute: Callable[[Any], Any]) -> Any:
        """Collective. For the current batch, from the rank whose turn it is."""
        if not self._results:
            device, own = next(self._ensemble.parameters()).device, None
            with serve_experts(self._ensemble):
                if (rank := rank_in(None)) < len(self._round):
                    own = compute(utils.apply_to_sample(lambda t: t.to(device), self._round[rank]))
            self._results = from_every_rank(own and utils.move_to_cpu(own), None)
        return self._results[self._place]


@contextlib.contextmanager
def _in_turns(cfg: Any, ensemble: nn.Module) -> Iterator[_Turns]:
    """Inside, a command sees one process, and only rank 0 writes its results."""
    cfg.distributed_training.distributed_world_size = 1
    cfg.distributed_training.distributed_rank = 0
    if rank_in(None):
        cfg.common_eval.results_path, cfg.common.log_format = None, "none"
        sys.stdout = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    turns = _Turns(ensemble)

    def progress(stock: Stock, batches: Any, **options: Any) -> Any:
        return stock(turns.over(batches), **options)

    with patch(progress_bar, progress_bar=Around(progress)):
        yield turns
