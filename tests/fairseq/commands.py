"""Runs the installed `fairseq-*` scripts. fairseq changes Hydra's globals, so never in pytest."""

import argparse
import gc
import json
import multiprocessing
import os
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import torch

from tests.ranks import free_port

BIN = Path(sys.executable).parent
SECONDS = 120

OWN = "--user-dir", Path(__file__).with_name("own_models")
SIZES = "--{0}-layers 2 --{0}-embed-dim 16 --{0}-ffn-embed-dim 24 --{0}-attention-heads 2 "
LOOP = (
    "--cpu --batch-size 4 --required-batch-size-multiple 1 --num-workers 0 --log-format json "
    "--dropout 0 --optimizer sgd --lr 0.5 --clip-norm 0.5 --max-epoch 1 --no-epoch-checkpoints "
)
DENSE = f"--arch transformer {SIZES.format('encoder')} {SIZES.format('decoder')} {LOOP}"
MOE = f"{DENSE} --arch transformer_moe --moe-expert-count 4 --moe-gate-loss-wt 0 "
LM = f"--task language_modeling --tokens-per-sample 12 {SIZES.format('decoder')} {LOOP}"


def _words(arguments):
    """A string is split as a shell would; a path stays whole."""
    return [w for a in arguments for w in (shlex.split(a) if isinstance(a, str) else [str(a)])]


def _rank_variables(ranks):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    launcher = [meeting | {"WORLD_SIZE": str(ranks), "RANK": str(r)} for r in range(ranks)]
    return launcher if ranks > 1 else [{}]


def launch(*command, ranks=1, fails=False, **variables):
    """In new interpreters, one for each of `ranks`, as torchrun would. Returns the output."""
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables
    with tempfile.TemporaryFile("w+") as log:
        processes = [
            subprocess.Popen(_words(command), env=variables | own, stdout=log, stderr=log)
            for own in _rank_variables(ranks)
        ]
        try:
            codes = [process.wait(SECONDS) for process in processes]
        finally:
            for process in processes:
                process.kill()
        log.seek(0)
        return _checked(codes, log.read(), fails)


def run(command, *arguments, ranks=1, fails=False, before=None):
    """The same, forked from an interpreter that has done the imports. Each rank calls `before`."""
    words = [str(BIN / f"fairseq-{command}"), *_words(arguments)]
    return _checked(*_server().submit(_fork, words, ranks, before).result(), fails)


def call(function, *arguments):
    """`function`'s result, in that interpreter."""
    return _server().submit(function, *arguments).result()


def _checked(codes, output, fails):
    assert None not in codes, f"hung:\n{output[-4000:]}"
    assert all(codes) if fails else not any(codes), f"exit codes {codes}:\n{output[-4000:]}"
    return output


@cache
def _server():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_everything)


def _import_everything():
    torch.set_num_threads(1)
    for name in ("fairseq_cli.train", "torch._dynamo"):
        __import__(name)
    gc.freeze()  # Or each fork's collector would copy every page.


def _fork(words, ranks, before):
    with tempfile.TemporaryFile("w+") as log:
        processes = [
            multiprocessing.get_context("fork").Process(target=_rank, args=(words, v, log, before))
            for v in _rank_variables(ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + SECONDS
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        log.seek(0)
        return codes, log.read()


def _rank(words, variables, log, before):
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    if before:
        before()
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")


def logged(output, kind):
    """The figures of the last line of that kind: "train", "valid" or "train_inner"."""
    figures = json.loads(re.findall(rf"\| {kind} \| (\{{.*\}})", output)[-1])
    return {key.removeprefix(f"{kind}_"): float(value) for key, value in figures.items()}


def translations(output):
    return sorted(re.findall(r"^D-(\d+)\t.*?\t(.*)", output, re.M))


def load(path):
    path = path / "checkpoint_last.pt" if path.is_dir() else path
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(path)


def assert_same_weights(actual, expected, tolerance=1e-5, entry=lambda state: state["model"]):
    # fairseq keeps an uninitialised number under this name, only to know its device.
    actual, expected = (
        {key: value for key, value in entry(load(path)).items() if "_float_tensor" not in str(key)}
        for path in (actual, expected)
    )
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
