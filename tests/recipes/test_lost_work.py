"""A run loses neither its own work nor the user's files, and says what went wrong."""

import atexit
import functools
import json
import os
import re
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.loggers.logger import DummyLogger
from safetensors.torch import load_file

from moe_recipes import cli
from moe_recipes.folder import check_folder, claim_folder
from moe_recipes.lm.module import LanguageModel
from moe_recipes.signals import until_second_interrupt
from moe_recipes.train import compose_recipe
from moe_recipes.training import run
from moe_recipes.training.checkpoint import last_checkpoint, read
from tests.checkpoint.stores import full_disk
from tests.recipes.runs import SAMPLES, TEXT, TINY, command, moe_train, refusal

SAMPLE = SAMPLES / "lm-v1.ckpt"
SMALL = [*TINY, "data.val_tokens=64", "data.context=8", "data.batch_size=4", "logger=none"]
SHORT = [*SMALL, "trainer.max_steps=2", "trainer.devices=1"]


class WritingAtExit(DummyLogger):
    """As Weights & Biases does."""

    def __init__(self, save_dir):
        super().__init__()
        if os.environ["RANK"] == "0":
            atexit.register(lambda: time.sleep(0.2) or Path(save_dir, "at exit").touch())


def at_exit(folder):
    return f"+logger.late={{_target_:{__name__}.WritingAtExit,save_dir:'{folder}'}}"


def last_line(outcome):
    assert outcome.code == 1
    assert "Traceback" not in outcome.errors
    return outcome.errors.splitlines()[-1]


@pytest.mark.slow
def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(tmp_path):
    steep = ["optimizer.lr=1e5", "optimizer.warmup_steps=100000", "trainer.checkpoint_every=10"]
    outcome = command(*SMALL, *steep, "logger=csv", f"output_dir={tmp_path}", at_exit(tmp_path))
    step = int(re.match(r"moe-train: the run diverged at step (\d+): ", last_line(outcome))[1])
    saved = read(last_checkpoint(tmp_path))
    assert saved["global_step"] == (step - 1) // 10 * 10
    assert all(tensor.isfinite().all() for tensor in saved["state_dict"].values())
    record = json.loads((tmp_path / "record.json").read_text(), parse_constant=pytest.fail)
    assert record["windows"][-1]["step"] >= step - 1
    assert (tmp_path / "at exit").exists()
    assert not (tmp_path / "summary.json").exists()


def spoiling(what):
    """After the second step, rank 1 has an infinity that no loss has shown yet."""

    def spoil(module, *_):
        weight = module.decoder.blocks[0].moe.experts.w_out
        if module.global_step == 2 and module.global_rank == 1:
            state = module.trainer.optimizers[0].state[weight]
            (weight if what == "weight" else state[what]).detach()[0, 0, 0] = torch.inf

    return mock.patch.object(LanguageModel, "on_train_batch_end", spoil)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "more", "cause"),
    [
        ("weight", "trainer.sharded_checkpoint=true", "w_out or its optimizer state is not finite"),
        ("momentum_buffer", "layout=fsdp", "w_out or its optimizer state is not finite"),
        ("weight", "trainer.max_steps=2", "val_loss is nan"),
    ],
)
def test_what_is_not_finite_on_one_rank_is_never_saved(what, more, cause, tmp_path):
    options = [*SMALL, more, "trainer.checkpoint_every=1", f"output_dir={tmp_path}"]
    assert cause in last_line(command(*options, within=functools.partial(spoiling, what)))
    assert read(last_checkpoint(tmp_path))["global_step"] == 1


class SecondRun(DummyLogger):
    """Tries to take the folder of the run that it logs, and notes the answer there."""

    def __init__(self, save_dir):
        super().__init__()
        self.folder = Path(save_dir)

    def log_metrics(self, *_, **__):
        second = mock.Mock(output_dir=self.folder)
        with pytest.raises(ValueError, match="is in use by a run that is still going"):
            check_folder(second, None)
        with (
            pytest.raises(ValueError, match="is in use"),
            claim_folder(second, last_checkpoint(self.folder)),
        ):
            pass
        (self.folder / "refused").touch()


@pytest.mark.slow
def test_a_run_has_its_folder_to_itself(tmp_path):
    moe_train(
        tmp_path, *SHORT, f"+logger.second={{_target_:{__name__}.SecondRun,save_dir:{tmp_path}}}"
    )
    assert (tmp_path / "refused").exists()


@pytest.mark.slow
def test_a_run_in_its_corpus_s_folder_neither_removes_the_text_nor_reads_itself(tmp_path):
    (chat := tmp_path / "logs" / "chat.txt").parent.mkdir()
    chat.write_text(TEXT, "utf-8")
    options = [*SHORT, "logger=csv", f"data.path={tmp_path}", "overwrite=true"]
    first, second = (moe_train(tmp_path, *options)["val_loss"] for _ in range(2))
    assert first == second
    assert chat.read_text("utf-8") == TEXT


@pytest.mark.parametrize("name", ["summary.json", "checkpoints/last.ckpt", "model/config.json"])
def test_a_users_file_with_the_name_of_an_output_is_not_written_over(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    config = compose_recipe(
        ["recipe=finetune", "model.name=x", f"output_dir={tmp_path}", "overwrite=true"]
    )
    with pytest.raises(ValueError, match=f"{name}' is not known to be a run's"):
        check_folder(config, None)


class StoppingRank(DummyLogger):
    """Rank 1 stops, and a process of its own presses Ctrl-C twice."""

    def log_metrics(self, *_, **__):
        if os.environ["RANK"] == "1":
            supervisor = os.getppid()
            if os.fork() == 0:
                for seconds in (0.2, 1.5):
                    time.sleep(seconds)
                    os.kill(supervisor, signal.SIGINT)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.slow
def test_a_second_ctrl_c_ends_a_run_with_a_stopped_rank(tmp_path):
    stopping = f"+logger.stop={{_target_:{__name__}.StoppingRank}}"
    outcome = command(*SMALL, stopping, f"output_dir={tmp_path}")
    assert last_line(outcome).endswith("moe-train: stopped")
    assert "Ctrl-C now ends the run at once" in outcome.errors


def test_neither_the_echo_of_a_ctrl_c_nor_another_sigterm_cuts_the_save_short():
    handler = until_second_interrupt(lambda _: None, end := mock.Mock())
    with mock.patch.object(time, "monotonic", side_effect=[0, 0.01, 5, 6]):
        for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
            handler(number)
        end.assert_not_called()
        handler(signal.SIGINT)
    end.assert_called_once()


def at_home(folder):
    return mock.patch.dict(os.environ, HOME=str(folder))


@pytest.mark.slow
def test_every_path_takes_a_tilde(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / "a.txt").write_text(TEXT, "utf-8")
    (home / "mine/router").mkdir(parents=True)
    (home / "mine/router/calm.yaml").write_text("z_weight: 0.5")
    options = [*SHORT, "logger=csv", "data.path=~/a.txt", "data.cache_dir='~/cache'", "router=calm"]
    for words in (
        ["--multirun", *options, "output_dir='~/sweep'", at_exit("~")],
        [*options, "output_dir='~/run'", "resume='~/sweep/0'", "trainer.max_steps=3"],
    ):
        outcome = command(
            "--config-dir", "~/mine", *words, cwd=tmp_path, within=functools.partial(at_home, home)
        )
        assert outcome.code == 0, outcome.errors
    monkeypatch.chdir(tmp_path)
    with at_home(home):
        cli.main(["report", "~/run", "--output=~/a.html"])
        cli.main(["generate", "~/run", "--length=1"])
        cli.main(["checkpoint", "merge", "~/run", "~/a.safetensors"])
        assert compose_recipe(["data.tokenizer='~/t'"]).data.tokenizer == f"{home}/t"
        assert compose_recipe(["recipe=finetune", "model.name='~/m'"]).model.name == f"{home}/m"
    assert list(tmp_path.iterdir()) == [home]
    for name in ("at exit", "cache", "run/logs", "run/summary.json", "a.html", "a.safetensors"):
        assert (home / name).exists()


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_a_full_disk_is_named_and_leaves_the_checkpoint_before(sharded, tmp_path):
    options = [*SHORT, f"trainer.sharded_checkpoint={sharded}", f"output_dir={tmp_path}"]
    assert command(*options).code == 0
    before = set(tmp_path.rglob("*"))
    options += [f"resume={tmp_path}", "trainer.max_steps=3"]
    outcome = command(*options, within=functools.partial(full_disk, 20_000))
    assert re.search(r"write .*checkpoints/last.ckpt.*File too large", last_line(outcome))
    assert read(last_checkpoint(tmp_path), weights=True)["global_step"] == 2
    assert set(tmp_path.rglob("*")) == before


def test_a_full_disk_is_named_by_each_command(tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(SAMPLES / "record-v1.json", tmp_path / "run/record.json")
    for *words, output in (
        ["checkpoint", "merge", str(SAMPLE), "a.safetensors"],
        ["report", str(tmp_path / "run"), "--output", "a.html"],
    ):
        message = f"^moe: cannot write .*{output}'.*File too large"
        with pytest.raises(SystemExit, match=message), full_disk(1000):
            cli.main([*words, str(tmp_path / output)])
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def flipped(data):
    weight = read(SAMPLE)["state_dict"]["decoder.blocks.0.moe.experts.w_in"].numpy().tobytes()
    return data.replace(weight, bytes([weight[0] ^ 1]) + weight[1:])


@pytest.mark.slow_except("flipped-is damaged: Bad CRC-32")
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (flipped, "is damaged: Bad CRC-32"),
        (lambda data: data.replace(b"moe_recipe", b"moe\xffrecipe"), "is damaged: Bad CRC-32"),
        (lambda data: data[:5000], "is damaged: its end is missing"),
        (lambda data: b"", "is empty"),
    ],
)
def test_a_damaged_checkpoint_is_named(spoil, cause, tmp_path):
    (last := last_checkpoint(tmp_path)).parent.mkdir()
    last.write_bytes(spoil(SAMPLE.read_bytes()))
    for words in (["generate"], ["checkpoint", "inspect"]):
        with pytest.raises(SystemExit, match=f"^moe: '{last}' {cause}"):
            cli.main([*words, str(tmp_path)])
    if spoil is flipped:
        assert f"'{last}' {cause}" in refusal(*TINY, f"resume={tmp_path}", cwd=tmp_path)


def test_moe_checkpoint_takes_a_runs_checkpoint(tmp_path, capsys):
    cli.main(["checkpoint", "merge", str(SAMPLE), str(tmp_path / "a.safetensors")])
    expected = dict(torch.load(SAMPLE, weights_only=True)["state_dict"])
    torch.testing.assert_close(load_file(tmp_path / "a.safetensors"), expected, rtol=0, atol=0)
    cli.main(["checkpoint", "inspect", str(SAMPLE)])
    output = capsys.readouterr().out
    assert "Optimizers: 1" in output
    assert "'decoder.blocks.0.moe.experts.w_in' [2, 8, 8] float32" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", SAMPLE, f"--seed={2**64}"], "seed is"),
        (["generate", SAMPLE, "--prompt=\udcff"], "prompt has bytes"),
        (["checkpoint", "inspect", "nonsense://a"], "fsspec cannot open 'nonsense://a'"),
    ],
)
def test_input_that_another_library_would_refuse_gets_one_line(words, message):
    with pytest.raises(SystemExit, match=f"^moe: {message}"):
        cli.main(list(map(str, words)))


def a_bug_on_rank_1():
    def check(_):
        return os.environ["RANK"] == "1" and len(5)

    return mock.patch.object(run, "_check_batch_size", check)


def test_a_bug_on_one_rank_gets_its_traceback(tmp_path):
    code, _, errors = command(*SMALL, cwd=tmp_path, within=a_bug_on_rank_1)
    assert code == 1
    assert re.search(r"(?s)Traceback.*in _train.*TypeError: object of type 'int'", errors)


def test_a_bug_in_a_command_is_not_taken_for_bad_input():
    """Our own line fails here, but not by a `raise`."""
    with (
        mock.patch("moe_recipes.corpus.sampling.read", return_value=None),
        pytest.raises(TypeError, match="not subscriptable"),
    ):
        cli.main(["generate", str(SAMPLE)])
