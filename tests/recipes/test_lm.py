"""The `lm` recipe's model, its layouts, and `moe generate`."""

import itertools
import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from moe_recipes import cli
from moe_recipes.corpus.sampling import continuation
from moe_recipes.lm.model import Decoder, allocate
from moe_recipes.lm.predictor import load_decoder
from moe_recipes.train import compose_recipe
from moe_recipes.training.checkpoint import last_checkpoint, read
from tests.ranks import run_ranks
from tests.recipes.runs import SAMPLES, TEXT, TINY, command, moe_train, signalling

SAMPLE = SAMPLES / "lm-v1.ckpt"
RUN = [*TINY, "trainer.max_steps=6", "optimizer.warmup_steps=0", "logger=none"]


def decoder_of(*overrides, vocabulary=256):
    config = compose_recipe(overrides)
    return Decoder(config.model, config.router, vocabulary)


@pytest.fixture(scope="module")
def alone(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, moe_train(folder, *RUN, f"data.path={text}", "trainer.devices=1")


def test_val_loss_is_the_mean_over_the_last_tenth(alone):
    folder, summary = alone
    decoder = load_decoder(read(last_checkpoint(folder)), 256)
    held_out = torch.tensor(list(TEXT.encode()))[-(len(TEXT.encode()) // 10) :]
    logits = torch.cat([decoder(window[None])[0] for window in held_out[:-1].split(64)])
    expected = F.cross_entropy(logits, held_out[1:]).item()
    assert summary["val_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow_except("sliced")
@pytest.mark.parametrize("layout", ["replicated", "sliced", "fsdp"])
def test_each_layout_equals_one_process(layout, alone, text, tmp_path):
    summary = moe_train(tmp_path, *RUN, f"data.path={text}", f"layout={layout}")
    assert (summary["world_size"], summary["parameters"]) == (2, alone[1]["parameters"])
    assert summary["val_loss"] == pytest.approx(alone[1]["val_loss"], abs=1e-5)


def test_a_run_of_two_ranks_goes_on_in_one_process(alone, text, tmp_path):
    options = [*RUN, f"data.path={text}", "trainer.log_every=1"]
    assert command(*options, f"output_dir={tmp_path}", signalling("SIGINT", "rank", 2)).code == 1
    summary = moe_train(tmp_path, *options, f"resume={tmp_path}", "trainer.devices=1")
    assert summary["val_loss"] == pytest.approx(alone[1]["val_loss"], abs=1e-5)


@pytest.mark.slow
def test_the_dense_model_and_accumulation(tmp_path):
    """With no balance loss, passes over parts of a step add up to the step."""
    dense = [*RUN, "model.num_experts=0", "data.val_tokens=256"]
    whole = moe_train(tmp_path / "whole", *dense, "trainer.devices=1")
    parts = moe_train(tmp_path / "parts", *dense, "trainer.accumulate_grad_batches=4")
    assert parts["val_loss"] == pytest.approx(whole["val_loss"], abs=1e-5)
    sparse = decoder_of(*TINY)  # Both of its experts are active.
    active = [p for name, p in sparse.named_parameters() if "router" not in name]
    assert whole["parameters"] == sum(p.numel() for p in active)


def allocated_shard(rank):
    torch.manual_seed(0)
    expected = decoder_of("router=cosine").state_dict()
    torch.manual_seed(0)
    with torch.device("meta"):
        decoder = decoder_of("router=cosine")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        allocate(decoder, {})
    for name, parameter in decoder.named_parameters():
        own = expected[name].chunk(2)[rank] if "experts" in name else expected[name]
        assert torch.equal(parameter, own)
    largest = max(event.nbytes() for event in profile.kineto_results.events())
    assert largest == expected["blocks.0.moe.experts.w_in"].nbytes // 2


def test_a_rank_allocates_only_its_own_experts_with_the_weights_of_one_process():
    run_ranks(2, allocated_shard)


@pytest.mark.parametrize(
    ("preset", "vocabulary", "millions"),
    [("laptop", 256, 1), ("small", 256, 21), ("medium", 50257, 559), ("olmoe", 50280, 6919)],
)
def test_the_presets_have_the_stated_sizes(preset, vocabulary, millions):
    with torch.device("meta"):
        decoder = decoder_of(f"model={preset}", vocabulary=vocabulary)
    assert round(sum(p.numel() for p in decoder.parameters()) / 1e6) == millions


@pytest.mark.parametrize("router", ["softmax", "sigmoid", "cosine"])
@torch.no_grad()
def test_the_cache_gives_the_logits_of_no_cache(router):
    decoder, tokens, cache = decoder_of(f"router={router}").eval(), torch.randint(256, (2, 12)), {}
    logits = torch.cat([decoder(part, cache) for part in tokens.split([5, 1, 1, 5], 1)], 1)
    torch.testing.assert_close(logits, decoder(tokens))


@torch.no_grad()
def test_generation_feeds_one_token_a_step_and_restarts_from_half_a_context():
    decoder, fed, seen = decoder_of().eval(), [], []

    def predict(tokens, cache):
        fed.append(tokens.shape[1])
        return decoder(tokens, cache := cache or {}), cache

    def choose(logits):
        seen.append(logits)
        return int(logits.argmax())

    tokens = [1, 2, 3]
    tokens += list(itertools.islice(continuation(predict, tokens, 6, choose), 9))
    assert fed == [3, 1, 1, 1] * 2 + [3]
    for step, logits in enumerate(seen):
        window = tokens[step - step % 4 : step + 3]
        torch.testing.assert_close(logits, decoder(torch.tensor([window]))[0, -1])


@pytest.mark.slow
def test_a_checkpoint_carries_its_tokenizer(text, tokenizer_folder, tmp_path, capsys):
    shutil.copytree(tokenizer_folder, own := tmp_path / "tokenizer")
    options = [f"data.path={text}", f"data.tokenizer={own}", "trainer.sharded_checkpoint=true"]
    options += ["data.context=8", "optimizer.lr=0.05", "trainer.max_steps=60", "trainer.devices=1"]
    code, output, errors = command(*RUN, *options, f"output_dir={tmp_path / 'run'}", samples=True)
    assert code == 0, errors
    shutil.rmtree(own)
    cli.main(["generate", str(tmp_path / "run")])
    assert output.endswith(f"A sample:\n\n{capsys.readouterr().out}")
    greedy = ["--prompt", "Er aß Äpfel für", "--length", "4", "--temperature", "0"]
    cli.main(["generate", str(last_checkpoint(tmp_path / "run")), *greedy])
    assert len(sample := capsys.readouterr().out.strip()) >= len(greedy[1]) + 3
    assert sample in TEXT


def test_the_first_checkpoint_format_opens(capsys):
    cli.main(["generate", str(SAMPLE), "--prompt", "the", "--length", "9", "--temperature", "0"])
    assert capsys.readouterr().out == "the the the \n"


def test_generate_refuses_what_is_not_its_checkpoint(tmp_path):
    saved = torch.load(SAMPLE, weights_only=True)
    cases = {
        "has format 3": saved | {"moe_recipe": {"version": 3}},
        "predicts no text": saved | {"moe_recipe": saved["moe_recipe"] | {"recipe": "vision"}},
        "not a checkpoint": {"a": 1},
        "is damaged": {"code": nn.Identity()},
    }
    for message, content in cases.items():
        torch.save(content, tmp_path / "x.ckpt")
        with pytest.raises(SystemExit, match=message):
            cli.main(["generate", str(tmp_path / "x.ckpt")])
