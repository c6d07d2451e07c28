"""The record for `moe report`, from fairseq's log: a window for each epoch, and no routing."""

import math
from collections.abc import Iterable

import numpy as np

from moe_recipes.report.record import Record, Window


def record_of(logged: Iterable[dict[str, float]]) -> Record:
    """`logged` has the "train_*" or "valid_*" figures of each line, with losses in bits."""
    epochs: dict[int, dict[str, float]] = {}
    for figures in logged:  # A run that is resumed after a crash logs some steps again.
        step = int(figures.get("train_num_updates", figures.get("valid_num_updates", 0)))
        epochs.setdefault(step, {}).update(figures)
    record, previous = Record(), 0
    for step, figures in sorted(epochs.items()):
        if "valid_nll_loss" in figures:
            record.validation.append((step, figures["valid_nll_loss"] * math.log(2)))
        if figures.get("train_wps"):  # It is 0 until fairseq has timed a step.
            steps, previous = step - previous, step
            tokens = round(figures["train_wpb"] * steps)
            loss = figures["train_nll_loss"] * math.log(2) * steps
            seconds = tokens / figures["train_wps"]
            record.add(Window(step, steps, seconds, tokens, loss, 0, np.zeros((0, 0), np.int64)))
    return record
