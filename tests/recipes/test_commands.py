"""`moe-train`'s options and its output folder, as a user meets them."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import moe_backends
from moe_recipes import cli
from moe_recipes.text import MAX_FILE_BYTES
from moe_recipes.train import compose_recipe
from tests.recipes.runs import SAMPLES, TEXT, TINY, command, moe_train, refusal

SAMPLE = SAMPLES / "lm-v1.ckpt"
CONFIGS = Path(__file__).parents[2] / "configs"
SHORT = [*TINY, "trainer.max_steps=2", "trainer.devices=1", "data.val_tokens=64"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def run(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("run")
    steps = ["trainer.max_steps=5", "trainer.log_every=2", "trainer.validate_every=3"]
    moe_train(folder, f"data.path={text}", *TINY, *steps)
    return folder


def test_a_run_leaves_a_summary_and_both_logs(run):
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["recipe"], summary["steps"], summary["world_size"]) == ("lm", 5, 2)
    assert summary["backend"] == moe_backends.select("cpu").name
    assert summary["parameters"] == 2 * 256 * 8 + 4 * 8 * 8 + 3 * 8 + 2 * (8 + 3 * 4 * 8)
    assert min(summary["tokens_per_second"], summary["peak_memory_bytes"]) > 0

    rows = list(csv.DictReader((run / "logs/version_0/metrics.csv").read_text().splitlines()))
    events = EventAccumulator(str(run / "tensorboard/version_0")).Reload()
    logged = dict.fromkeys(["loss", "aux_loss", "lr", "tokens_per_second"], (1, 3, 4))
    for name, steps in (logged | {"val_loss": (2, 4)}).items():
        values = {int(row["step"]): float(row[name]) for row in rows if row[name]}
        assert tuple(values) == steps
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(values)
    assert values[4] == summary["val_loss"]
    for logger in ("logs", "tensorboard"):
        assert (
            yaml.safe_load((run / logger / "version_0/hparams.yaml").read_text())
            == summary["config"]
        )
    assert events.PluginTagToContent("hparams")


@pytest.mark.slow
def test_a_run_is_written_over_only_when_asked_and_never_for_bad_input(run, tmp_path):
    shutil.copytree(run, folder := tmp_path / "run")
    mine = {"notes.txt", "logs/chat.txt", "checkpoints/best.ckpt", "model/config.json"}
    for name in mine:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    before = contents(folder)
    cases = {
        "holds a run's checkpoints, summary.json": [],
        "no such file": ["overwrite=true", "data.path=missing.txt"],
        "expert_parallel": ["overwrite=true", "layout.expert_parallel=3"],
        "would remove": ["overwrite=true", "data.path=run/logs"],
        "data.path is None, but the checkpoint to resume has /": ["resume=run", "data.path=null"],
        "sharded_checkpoint=False": ["resume=run", "trainer.sharded_checkpoint=true"],
    }
    for message, overrides in cases.items():
        assert message in refusal(*SHORT, "output_dir=run", *overrides, cwd=tmp_path)
        assert contents(folder) == before
    assert moe_train(folder, *SHORT, "overwrite=true", "logger=csv")["steps"] == 2
    left = {str(path.relative_to(folder)) for path in contents(folder)}
    assert mine | {"logs/version_0/metrics.csv"} <= left
    assert not any("version_1" in name or "tensorboard" in name for name in left)


@pytest.mark.slow
def test_multirun_with_a_users_own_config_folder(tmp_path):
    (tmp_path / "mine/router").mkdir(parents=True)
    (tmp_path / "mine/router/calm.yaml").write_text("z_weight: 0.5")
    sweep = ["router=calm", "trainer.devices=1,2", "output_dir=sweep"]
    options = [option for option in SHORT if "devices" not in option]
    outcome = command("--multirun", "--config-dir", "mine", *options, *sweep, cwd=tmp_path)
    assert outcome.code == 0, outcome.errors
    one, two = (json.loads((tmp_path / f"sweep/{n}/summary.json").read_text()) for n in (0, 1))
    assert (one["world_size"], two["world_size"]) == (1, 2)
    assert one["config"]["router"]["z_weight"] == 0.5
    assert one["val_loss"] == pytest.approx(two["val_loss"], abs=1e-5)


@pytest.mark.slow
def test_help_lists_the_groups_and_the_recipes_keys():
    code, output, _ = command("recipe=finetune", "--help")
    assert code == 0
    for group in "model router data optimizer layout compression accelerator logger".split():  # noqa: SIM905
        assert re.search(f"^{group}: \\w+", output, re.M)
    assert "  name: ???" in output


@pytest.mark.slow_except("B\\xfccher (1).txt")
@pytest.mark.parametrize("name", ["Bücher (1).txt", "a[1], b.txt", "a,b.txt", "Tom's $5 (x).txt"])
def test_the_message_shows_how_to_quote_a_path(name, tmp_path):
    advice = refusal(f"data.path={name}", cwd=tmp_path).partition("twice: ")[2]
    assert compose_recipe(shlex.split(advice)).data.path == name


@pytest.mark.slow
def test_a_path_with_brackets_and_umlauts_trains(tmp_path):
    (text := tmp_path / "Bücher [1]" / "a (1).txt").parent.mkdir()
    text.write_text(TEXT, "utf-16")
    assert moe_train(tmp_path / "Läufe [1]", *SHORT, f"data.path='{text.parent}'")["steps"] == 2


@pytest.mark.slow_except(
    "data.path=empty.txt-'empty.txt' is empty",
    "data.paht=x-data.paht",
    "model.top_k=9-top_k is 9",
    "resume=short.txt-not a checkpoint",
)
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path=empty.txt", "'empty.txt' is empty"),
        ("data.path=short.txt", "too short: it has 5 tokens.*at least 650"),
        ("data.path=huge.txt", "is not text"),
        ("data.tokenizer=.", "cannot load a tokenizer from '.'"),
        ("data.paht=x", "data.paht"),
        ("+data.paht=x", "paht"),
        ("output_dir=s3://bucket/run", "must be a local folder"),
        ("seed=4294967296", "seed is 4294967296"),
        ("+logger.mine=3", "logger.mine is 3"),
        ("recipe=speech", "recipe/speech"),
        ("trainer.max_steps=many", "many"),
        ("trainer.devices=0", "trainer.devices is 0"),
        ("trainer.accumulate_grad_batches=3", "a multiple of 2 ranks × 3"),
        ("accelerator.precision=7", "7"),
        ("accelerator.device=tpu", "accelerator.device is 'tpu'"),
        ("accelerator.backend=tpu", "backend is 'tpu'"),
        ("model.top_k=9", "top_k is 9"),
        ("model.heads=5", "model.heads"),
        ("model.num_experts=0 router=cosine", "there is no router"),
        ("router.scores=tanh", "scores is 'tanh'"),
        ("optimizer.freeze_step=5", "Muon has no such option"),
        ("compression.reduce_dtype=fp8", "reduce_dtype is 'fp8'"),
        ("compression.exchange_dtype=int4", "exchange_dtype is 'int4'"),
        ("logger.csv._target_=nowhere.Logger", "cannot make a logger"),
        ("resume=short.txt", "not a checkpoint"),
        (f"resume={SAMPLE} model.dim=96", "model.dim is 96, but the checkpoint to resume has 8"),
        (f"resume={SAMPLE} optimizer=onebit_adam", "to resume has AdamW"),
        (f"resume={SAMPLE} optimizer.lr=1", "optimizer.lr is 1.0, but"),
        (f"resume={SAMPLE} trainer.max_steps=200", "is at step 200"),
    ],
)
def test_bad_input_gets_one_line(overrides, message, tmp_path):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("hello")
    with open(tmp_path / "huge.txt", "wb") as huge:
        huge.truncate(MAX_FILE_BYTES + 1)
    assert re.search(message, refusal(*TINY, *overrides.split(), cwd=tmp_path))
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow_except("layout")
@pytest.mark.parametrize("group", ["accelerator", "compression", "data", "layout", "logger"])
def test_each_choice_of_a_group_fits_its_schema_and_differs(group):
    choices = [
        f.stem for f in (CONFIGS / group).glob("*.yaml") if f.stem not in ("digits", "images")
    ]
    configs = {repr(getattr(compose_recipe([f"{group}={c}"]), group)) for c in choices}
    assert len(configs) == len(choices) > 1


def test_doctor_names_the_backend_in_use(capsys):
    cli.main(["doctor", "--quick"])
    lines = capsys.readouterr().out.splitlines()
    (in_use,) = (line for line in lines if "in use" in line)
    assert in_use.split()[0] == moe_backends.select("cpu").name
    assert any("cpu-avx2" in line for line in lines)
