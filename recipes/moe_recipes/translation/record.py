"""The record for `moe report`, from fairseq's log: a window for each epoch."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from moe_recipes.report.record import Record, Window


def record_of(logged: Iterable[dict[str, float]], routing: Sequence[dict[str, Any]] = ()) -> Record:
    """`logged` has the "train_*" or "valid_*" figures of each line, with losses in bits."""
    epochs: dict[int, dict[str, float]] = {}
    for figures in logged:  # A run that is resumed after a crash logs some steps again.
        step = int(figures.get("train_num_updates", figures.get("valid_num_updates", 0)))
        epochs.setdefault(step, {}).update(figures)
    last: Any = routing[-1] if routing else {"layers": [], "layout": (1, 1), "counts": []}
    shape = np.shape(last["counts"]) if last["layers"] else (0, 0)
    routed = {epoch["step"]: epoch for epoch in routing if epoch["layers"]}
    record, previous = Record(last["layers"]), 0
    for step, figures in sorted(epochs.items()):
        if "valid_nll_loss" in figures:
            record.validation.append((step, figures["valid_nll_loss"] * math.log(2)))
        if figures.get("train_wps"):  # It is 0 until fairseq has timed a step.
            steps, previous = step - previous, step
            tokens = round(figures["train_wpb"] * steps)
            loss = figures["train_nll_loss"] * math.log(2) * steps
            seconds = tokens / figures["train_wps"]
            window = Window(step, steps, seconds, tokens, loss, 0, np.zeros(shape, np.int64))
            for epoch in (routed[end] for end in routed if step - steps < end <= step):
                window += _routing_window(step, epoch, last["layout"][0])
            record.add(window)
    record.use_layout(*last["layout"])
    return record


def _routing_window(step: int, epoch: dict[str, Any], owners: int) -> Window:
    """An epoch in another layout is counted as if these `owners` had held the experts in order."""
    counts, by_rank = np.array(epoch["counts"]), np.array(epoch["by_rank"])
    if by_rank.shape[1] != owners:
        by_rank = counts.reshape(len(counts), owners, -1).sum(2)
    return Window(step, 0, 0, 0, 0, epoch["drops"], counts, by_rank, epoch["moves"])
