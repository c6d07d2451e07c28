"""`moe bench --model` runs what it says. No test looks at a time."""

import shutil

import pytest
import torch

pytest.importorskip("transformers")

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moe_recipes import cli
from moe_recipes.bench import compare, files, model
from tests.huggingface.models import OURS, tiny


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(compare, "warm_allocator", lambda: False)


def saved(folder, kind="mixtral", **options):
    plain = {"num_hidden_layers": 1, "output_router_logits": False}
    tiny(kind, "eager", **plain | options).save_pretrained(folder)
    return str(folder)


def bench(name, options=""):
    cli.main(["bench", "--model", name, "--dtypes", "float32", "--rounds", "1", *options.split()])


@pytest.mark.slow
def test_each_contender_runs_the_prompt_the_decoding_steps_and_training(tmp_path, monkeypatch):
    calls = {OURS: [], "grouped_mm": []}
    for name, seen in calls.items():

        def spy(experts, x, *routing, seen=seen, forward=ALL_EXPERTS_FUNCTIONS[name]):
            seen.append((len(x), torch.is_grad_enabled()))
            return forward(experts, x, *routing)

        monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, name, spy)
    # Nearly every token ends the text, and generation must still go on.
    bench(saved(tmp_path / "model", eos_token_id=list(range(2, 48))), f"--output {tmp_path}")
    twice = 2 * [(512, False)] + 2 * 16 * [(1, False)] + 2 * [(256, True)]
    assert calls[OURS] == calls["grouped_mm"] == [(256, False), *twice]
    results, setting = files.read(tmp_path / "bench.json")
    assert [result.case.mode for result in results] == ["prompt", "generation", "training"]
    assert all(list(result.speed_ups()) == ["grouped_mm", "eager"] for result in results)
    assert "no tokenizer" in setting


def test_the_text_goes_through_the_models_tokenizer(tmp_path, tokenizer_folder):
    name = saved(shutil.copytree(tokenizer_folder, tmp_path / "model"), vocab_size=280)
    ids, _ = model.prompt_of(name, 280)
    assert ids.shape == (1, 512)
    assert "data" in model.PretrainedTokenizer(name).decode(ids[0].tolist())


@pytest.mark.slow
def test_experts_with_other_outputs_are_not_timed(tmp_path, monkeypatch):
    forward = ALL_EXPERTS_FUNCTIONS[OURS]
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, OURS, lambda *a: 1.1 * forward(*a))
    with pytest.raises(SystemExit, match="the outputs differ from those of grouped_mm"):
        bench(saved(tmp_path))


def test_only_a_peer_far_behind_another_is_spared_the_later_rounds():
    assert model._in_the_race({"ours": 9, "grouped_mm": 1, "auto": 2, "eager": 4}) == [
        "ours",
        "grouped_mm",
        "auto",
    ]


def test_a_model_that_will_not_do_gets_one_line(tmp_path):
    models = {
        "has no experts": saved(tmp_path / "dense", "llama"),
        "takes 64 tokens": saved(tmp_path / "short", max_position_embeddings=64),
        "does not load": str(tmp_path / "absent"),
    }
    for message, name in models.items():
        with pytest.raises(SystemExit, match=f"^moe: --model is .*{message}"):
            bench(name)


@pytest.mark.parametrize(
    "option", ["--shapes fine", "--random 2", "--ranks 2", "--link 10", "--backend reference"]
)
def test_an_option_of_the_layer_is_refused(option):
    with pytest.raises(SystemExit, match=f"{option.split()[0]}.* does not go with --model"):
        bench("unread", option)
