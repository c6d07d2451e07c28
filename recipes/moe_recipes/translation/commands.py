"""Runs a stock fairseq command. It needs its own process, since it takes over Hydra's globals."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

# Or glibc hands each step's logits back to the system, and the page faults cost a sixth of a step.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def run_fairseq(folder: Path, command: str, *arguments: str) -> list[dict[str, Any]]:
    """Runs fairseq-COMMAND into COMMAND.log. Shows its progress, and returns each epoch's figures.

    It runs inside `folder`, since fairseq reads a colon in a path as a separator.
    """
    log, line, epochs = folder / f"{command}.log", "", []
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", f"fairseq_cli.{command}", *arguments],
        cwd=folder,
        env=_KEEP_FREED_MEMORY | os.environ | {"PYTHONUTF8": "1", "LOGLEVEL": "INFO"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    with process, log.open("a", encoding="utf-8", buffering=1) as file:
        for line in process.stdout or ():
            file.write(line)
            if found := re.search(r"\| (train_inner|train|valid) \| (\{.*\})", line):
                _show(found[1], figures := json.loads(found[2]))
                epochs += [figures] * (found[1] != "train_inner")
    if process.returncode:
        raise ValueError(f"fairseq-{command} failed: {line} (see {log})")
    return epochs


def _show(kind: str, figures: dict[str, Any]) -> None:
    if kind == "train_inner":
        print(f"step {figures['num_updates']}: perplexity {figures['ppl']}", flush=True)
    elif kind == "valid":
        print(f"epoch {figures['epoch']}: validation perplexity {figures['valid_ppl']}", flush=True)
