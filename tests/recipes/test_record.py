"""What a run records for its report."""

import csv
import json

import numpy as np
import pytest
import torch

from moe_recipes.report import charts
from moe_recipes.report.record import MAX_WINDOWS, Record, Window
from moe_recipes.report.runs import read_runs
from moe_recipes.training.preferences import preferred_tokens
from moe_recipes.translation import record as translation
from tests.recipes.runs import SAMPLES, TEXT, TINY, moe_train

STEPS, TOKENS_A_STEP = 6, 4 * 16
SMALL = [*TINY, "model.layers=2", "model.num_experts=4", "data.batch_size=4", "data.context=16"]
SMALL += [f"trainer.max_steps={STEPS}", "trainer.validate_every=2", "trainer.log_every=1"]


def record_of(folder, text, *overrides):
    moe_train(folder, f"data.path={text}", *SMALL, *overrides)
    return json.loads((folder / "record.json").read_text())


def column(record, name):
    return [window[name] for window in record["windows"]]


@pytest.fixture(scope="module")
def whole(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return folder, record_of(folder, text)


def test_it_holds_the_logged_losses_and_every_assignment(whole):
    folder, record = whole
    with open(folder / "logs/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    losses = [float(row["loss"]) for row in rows if row["loss"]]
    validation = [[int(row["step"]) + 1, float(row["val_loss"])] for row in rows if row["val_loss"]]
    assert (column(record, "loss"), record["validation"]) == (losses, validation)
    assert column(record, "tokens") == [TOKENS_A_STEP] * STEPS
    assert np.sum(column(record, "counts"), 2).tolist() == [[2 * TOKENS_A_STEP] * 2] * STEPS
    assert record["expert_parallel"] == 2
    labels = {bytes([byte]).decode(errors="backslashreplace") for byte in TEXT.encode()}
    preferred = {text for layer in record["preferences"] for own in layer for text, _ in own}
    assert set() < preferred <= labels


@pytest.mark.slow
def test_two_ranks_record_what_one_process_does(whole, text, tmp_path):
    alone = record_of(tmp_path, text, "trainer.devices=1", "trainer.accumulate_grad_batches=2")
    assert column(alone, "batches") == [2] * STEPS
    assert column(alone, "tokens") == column(whole[1], "tokens")
    # Later steps differ, because the balance loss looks at one micro-batch.
    assert column(alone, "counts")[0] == column(whole[1], "counts")[0]


@pytest.mark.slow
def test_a_resumed_run_has_every_step_once(whole, text, tmp_path):
    """The second part is run twice, so the folder's record is ahead of the checkpoint."""
    record_of(tmp_path, text, "trainer.max_steps=2")  # The warm-up does not depend on max_steps.
    early = tmp_path / "checkpoints" / "early.ckpt"
    early.write_bytes(early.with_name("last.ckpt").read_bytes())
    record_of(tmp_path, text, "trainer.max_steps=4", f"resume={early}")
    resumed = record_of(tmp_path, text, f"resume={early}")
    for name in ("step", "loss", "counts"):
        assert column(resumed, name) == column(whole[1], name)
    assert resumed | {"windows": None} == whole[1] | {"windows": None}


@pytest.mark.slow
def test_drops_are_the_assignments_over_capacity(text, tmp_path):
    record = record_of(tmp_path, text, "trainer.devices=1", "router.capacity_factor=1")
    over = (np.array(column(record, "counts")) - 2 * TOKENS_A_STEP // 4).clip(min=0).sum((1, 2))
    assert over.any()
    assert column(record, "drops") == over.tolist()


def test_fairseqs_log_becomes_nats_and_steps_that_it_repeats_count_once():
    def epoch(step, bits, wps=50):
        return {
            "train_num_updates": step,
            "train_nll_loss": bits,
            "train_wpb": 10,
            "train_wps": wps,
        }

    valid = {"valid_num_updates": 5, "valid_nll_loss": 4}
    record = translation.record_of([epoch(5, 3), valid, epoch(8, 9), epoch(8, 2), epoch(9, 2, 0)])
    assert record.validation == [(5, pytest.approx(np.log(16)))]
    windows = [(w.step, w.tokens, w.seconds, np.exp(w.loss / w.batches)) for w in record.windows]
    np.testing.assert_allclose(windows, [(5, 50, 1, 8), (8, 30, 0.6, 4)])


def test_a_long_run_stays_small_and_loses_nothing():
    record, counts = Record(), np.random.default_rng(0).integers(100, size=(3001, 2, 4))
    for step in range(1, 3001):
        record.add(Window(step, 1, 0.5, 10, 1.0, 0, counts[step]))
    assert MAX_WINDOWS / 2 < len(record.windows) <= MAX_WINDOWS
    assert [window.step for window in record.windows] == [*range(16, 3000, 16), 3000]
    for window in record.windows:
        steps = slice(window.step - window.batches + 1, window.step + 1)
        assert (window.counts == counts[steps].sum(0)).all()


def test_an_expert_prefers_what_it_draws_not_what_is_common():
    """Every expert sees "e" most, but no more than its share. One "z" is too few to tell."""
    rows = [("e", 0), ("e", 1), ("e", 2)] * 50 + [("q", 1)] * 9 + [("q", 0), ("z", 2)]
    rows += [("a", 0)] * 8 + [("b", 0)] * 4 + [("c", 1)] * 4 + [("d", 2)] * 12
    tokens, ids = torch.tensor([(ord(token), expert) for token, expert in rows]).T
    ids = torch.stack([ids, torch.full_like(ids, -1)], dim=1)
    assert preferred_tokens(tokens, ids, 4, chr) == [
        [("a", 1.0), ("b", 1.0)],
        [("q", 0.9), ("c", 1.0)],
        [("d", 1.0)],
        [],
    ]


def test_experts_move_and_the_losses_stay(whole, text, tmp_path):
    record = record_of(tmp_path, text, "layout.rebalance_every=2")
    assert column(record, "loss") == pytest.approx(column(whole[1], "loss"), abs=1e-5)
    moves = column(record, "moves")
    assert any(moves[2::2])
    assert not any(moves[1::2] + column(whole[1], "moves"))
    in_order = np.reshape(column(record, "counts"), (STEPS, 2, 2, 2)).sum(3).tolist()
    first = np.flatnonzero(moves)[0]
    assert column(record, "by_rank")[:first] == in_order[:first]
    assert column(record, "by_rank")[first] != in_order[first]
    drawn = {chart.title: chart.figure for chart in charts.loads(*read_runs([tmp_path]))}
    assert drawn["Moves"].data[1].y.tolist() == moves


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_opens(version):
    stored = json.loads((SAMPLES / f"record-v{version}.json").read_text())
    record = Record.from_dict(stored)
    assert [window.counts.tolist() for window in record.windows] == column(stored, "counts")
    assert all((w.by_rank.sum(1) == w.counts.sum(1)).all() for w in record.windows)
    assert any(window.moves for window in record.windows) == (version == 2)
