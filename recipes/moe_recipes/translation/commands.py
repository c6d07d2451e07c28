"""Runs a stock fairseq command. It needs its own process, since it takes over Hydra's globals."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from moe_recipes.files import writing
from moe_recipes.signals import (
    END_AT_ONCE,
    handling_stop_signals,
    how_to_resume,
    until_second_interrupt,
)

LAST = "checkpoints/checkpoint_last.pt"
_TRAIN = "from moe_recipes.translation.stoppable import main; main()"
_FIGURES = re.compile(r"\| (train_inner|train|valid) \| (\{.*\})")
_ROUTING = re.compile(r"\| routing \| (\{.*\})")
# Or glibc hands each step's logits back to the system, and the page faults cost a sixth of a step.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def run_fairseq(folder: Path, command: str, *arguments: str) -> None:
    """Runs fairseq-COMMAND into COMMAND.log, shows its progress, and hands signals on to it.

    It runs inside `folder`, since fairseq reads a colon in a path as a separator.
    """
    log, line, signals, divergence = folder / f"{command}.log", "", [], ""
    program = ["-c", _TRAIN] if command == "train" else ["-m", f"fairseq_cli.{command}"]
    process = subprocess.Popen(
        [sys.executable, "-u", *program, *arguments],
        cwd=folder,
        env=_KEEP_FREED_MEMORY | os.environ | {"PYTHONUTF8": "1", "LOGLEVEL": "INFO"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )

    def hand_on(number: int) -> None:
        signals.append(number)
        process.terminate()

    def end() -> None:
        process.send_signal(END_AT_ONCE)
        process.send_signal(signal.SIGCONT)

    file = log.open("a", encoding="utf-8", buffering=1)
    with handling_stop_signals(until_second_interrupt(hand_on, end)), writing(log), process, file:
        for line in process.stdout or ():
            file.write(line)
            if found := _FIGURES.search(line):
                _show(found[1], json.loads(found[2]))
            elif line.startswith("FloatingPointError: "):
                divergence = line.partition(" ")[2].strip()
    if signals:
        advice = f"; {how_to_resume(folder)}" if (folder / LAST).exists() else ""
        raise InterruptedError(f"stopped in fairseq-{command}{advice}")
    if process.returncode and divergence:
        raise ValueError(f"the run diverged: {divergence}; try a lower optimizer.lr (see {log})")
    if process.returncode:
        raise ValueError(f"fairseq-{command} failed: {line} (see {log})")


def logged_figures(folder: Path) -> list[dict[str, float]]:
    """Those of each epoch, as "train_*", and of each validation, as "valid_*"."""
    logged = _FIGURES.findall((folder / "train.log").read_text("utf-8"))
    epochs = [json.loads(figures) for kind, figures in logged if kind != "train_inner"]
    return [{key: float(value) for key, value in epoch.items()} for epoch in epochs]


def logged_routing(folder: Path) -> list[dict[str, Any]]:
    """What `RoutingCounts` has logged for each epoch."""
    return list(map(json.loads, _ROUTING.findall((folder / "train.log").read_text("utf-8"))))


def _show(kind: str, figures: dict[str, Any]) -> None:
    if kind == "train_inner":
        print(f"step {figures['num_updates']}: perplexity {figures['ppl']}", flush=True)
    elif kind == "valid":
        print(f"epoch {figures['epoch']}: validation perplexity {figures['valid_ppl']}", flush=True)
