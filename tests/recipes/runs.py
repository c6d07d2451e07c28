"""Runs `moe-train` in a process of its own, forked from the server that has done the imports."""

import contextlib
import gc
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from lightning.pytorch.loggers.logger import DummyLogger

from moe_recipes import train
from moe_recipes.lm import module as lm
from tests.ranks import _context

SAMPLES = Path(__file__).parents[1] / "samples"
TEXT = "Größe zählt nicht, sagte der Bär.\nEr aß Äpfel für zwölf Euro.\n" * 40
CHATS = [
    {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": answer}]}
    for ask, answer in [("Wer aß?", "Der Bär"), ("Was", "Äpfel für zwölf Euro"), ("Wie", "So")] * 7
]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{{ '<end>' if m.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
TINY = ["model.dim=8", "model.heads=1", "model.layers=1", "model.hidden_dim=4"]
TINY += ["model.num_experts=2"]


class Outcome(NamedTuple):
    code: int
    output: str
    errors: str


def _main(scratch, cwd, arguments, samples, within):
    gc.freeze()  # Or the collector would copy every page of the server.
    if not samples:  # The sample takes longer than a tiny run.
        lm._SAMPLED_UP_TO = 0
    os.setpgrp()  # As a shell does, so that a signal to the group reaches this command alone.
    os.chdir(cwd)
    os.environ.update(XDG_CACHE_HOME=scratch, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)  # The server imported torch before that was set.
    for descriptor in (1, 2):
        os.dup2(os.open(f"{scratch}/{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["moe-train", *arguments]
    with within():
        train.main()


def command(*arguments, cwd=".", samples=False, within=contextlib.nullcontext):
    """`within` makes a context for the command, which its ranks inherit."""
    words = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as scratch:
        process = _context.Process(target=_main, args=(scratch, cwd, words, samples, within))
        process.start()
        process.join(200)
        process.kill()
        return Outcome(process.exitcode, *(Path(scratch, name).read_text() for name in "12"))


def moe_train(folder, *overrides):
    """The summary of a run that must succeed."""
    outcome = command(f"output_dir='{folder}'", *overrides)
    assert outcome.code == 0, outcome.errors
    return json.loads(Path(folder, "summary.json").read_text())


def refusal(*arguments, **options):
    """The one line of a command that must fail."""
    code, _, errors = command(*arguments, **options)
    if code != 1 or errors.count("\n") != 1 or not errors.startswith("moe-train: "):
        pytest.fail(f"exit {code}: {errors}")
    return errors


class Signaller(DummyLogger):
    """A logger that sends a signal after a step: to the "command", its "group", or one "rank"."""

    def __init__(self, signal_name, to, step):
        super().__init__()
        self.number, self.to, self.step = signal.Signals[signal_name], to, step

    def log_metrics(self, metrics, step):
        if step + 1 == self.step and "loss" in metrics and os.environ["RANK"] == "1":
            os.kill(
                {"command": os.getppid(), "group": 0, "rank": os.getpid()}[self.to], self.number
            )
            time.sleep(0.5 * (self.to == "command"))  # The command has to hand it on.


def signalling(name, to, step):
    target = "tests.recipes.runs.Signaller"
    return f"+logger.signal={{_target_:{target},signal_name:{name},to:{to},step:{step}}}"
