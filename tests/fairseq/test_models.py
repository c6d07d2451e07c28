"""The architectures and their flags, in every stock command."""

import math
import re
import sys
from pathlib import Path

import moe_configs
import pytest
import torch
from torch.nn import functional as F

from tests.fairseq.commands import DENSE, LM, MOE, assert_same_weights, call, load, logged, run

CONFIGS = Path(moe_configs.__file__).with_name("fairseq")


@pytest.mark.slow
def test_a_language_model_trains_on_two_ranks_and_is_evaluated(sentences, tmp_path):
    flags = f"{LM} --arch transformer_lm_moe_gpt --attention-dropout 0 --moe-gate-loss-wt 0"
    flags += " --sample-break-mode eos --criterion moe_cross_entropy --save-dir"
    run("train", sentences, flags, tmp_path / "one", "--update-freq 2")
    output = run("train", sentences, flags, tmp_path / "two", ranks=2)
    assert_same_weights(tmp_path / "two", tmp_path / "one")
    evaluate = "--cpu --is-moe --gen-subset valid --sample-break-mode eos --path"
    scored = run("eval-lm", sentences, evaluate, tmp_path / "two" / "checkpoint_last.pt")
    loss = float(re.findall(r"Loss \(base 2\): ([\d.]+)", scored)[0])
    assert loss == pytest.approx(logged(output, "valid")["inner_loss"], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moe_translation", "moe_lm"])
def test_the_hydra_configs_train_on_two_ranks(pairs, sentences, tmp_path, name):
    sides = ["decoder"] if name == "moe_lm" else ["encoder", "decoder"]
    sizes = [f"model.{s}_embed_dim=16 model.{s}_ffn_embed_dim=8 model.{s}_layers=2" for s in sides]
    data = sentences if name == "moe_lm" else pairs
    options = f"task.data={data} checkpoint.save_dir={tmp_path} hydra.run.dir={tmp_path}"
    options += " optimization.max_update=1 model.moe_expert_count=6 dataset.num_workers=0"
    run("hydra-train", "--config-dir", CONFIGS, "--config-name", name, options, *sizes, ranks=2)
    assert load(tmp_path)["model"]["decoder.layers.1.moe_layer.experts.w_in"].shape == (6, 8, 16)


@pytest.mark.slow
def test_interactive_translates(trained, pairs, text):
    path = "--path", trained("")[0] / "checkpoint_last.pt"
    output = run("interactive", pairs, "--cpu --max-len-b 3 --input", text / "test.lo", *path)
    assert len(re.findall("^D-", output, re.M)) == 4


def _pretend_torch_is_a_source_build():
    import importlib

    from moe_integrations.fairseq import compat

    torch.__version__ = "2.13.0a0+git1234"
    importlib.reload(compat)


@pytest.mark.slow
def test_a_dense_model_gets_past_todays_libraries(pairs, tmp_path):
    flags = f"{DENSE} --bf16 --num-batch-buckets 2 --max-tokens 40 --save-dir"
    run("train", pairs, flags, tmp_path, ranks=2, before=_pretend_torch_is_a_source_build)
    assert "Loaded checkpoint" in run("train", pairs, flags, tmp_path, "--max-epoch 2", ranks=2)
    generate = "--cpu --max-len-b 3 --path", tmp_path / "checkpoint_last.pt"
    assert "BLEU4" in run("generate", pairs, *generate)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--moe-second-expert-policy sampling --moe-capacity-factor 1 --moe-gating-use-fp32 "
        "--moe-eval-capacity-token-fraction 0.25 --moe-balance-loss gshard --use-moe-pad-mask "
        "--moe-balance-scope rank --moe-gate-loss-combine-method average --moe-eom 0.2 "
        "--moe-fom 0.1 --activation-dropout 0.1 --record-a2a-perf-stats --offload-activations",
        "--moe-router sigmoid --moe-router-choice group_limited --moe-router-groups 2 --amp "
        "--moe-router-bias-rate 0.01 --moe-shared-ffn-dim 8 --moe-activation swiglu --store-ema",
        "--moe-router cosine --moe-router-choice expert_choice --encoder-moe-freq 1 "
        "--moe-z-loss-wt 0.01 --activation-fn gelu_accurate",
    ],
    ids=["branch", "deepseek", "expert-choice"],
)
def test_each_router_learns_on_two_ranks(trained, flags):
    folder, output = trained(f"{flags} --moe-gate-loss-wt 0.01 --max-epoch 2", 2)
    first, second = map(float, re.findall(r'"valid_loss": "([\d.]+)"', output))
    assert second < first
    if "bias-rate" in flags:
        assert load(folder)["model"]["encoder.layers.1.moe_layer.router.selection_bias"].any()
    if "a2a" in flags:
        assert logged(output, "train")["all_to_all_cpu_time_ms"] > 0


@pytest.mark.slow_except("--ddp-backend fully_sharded---ddp-backend fully_sharded")
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--ddp-backend fully_sharded", "--ddp-backend fully_sharded"),
        ("--use-bmuf", "--use-bmuf"),
        ("--zero-sharding os", "--zero-sharding"),
        ("--decoder-layerdrop 0.1 --distributed-world-size 2", "--decoder-layerdrop"),
        ("--optimizer adafactor --distributed-world-size 2", "--optimizer adafactor"),
        ("--optimizer onebit_adam --amp", "--amp"),
        ("--moe-top-k 5", "--moe-top-k"),
        ("--moe-eom 2", "--moe-eom"),
        ("--moe-router best", "--moe-router"),
        ("--moe-router-choice expert_choice", "--moe-router-choice"),
        ("--moe-freq 3", "--moe-freq"),
        ("--quant-noise-pq 0.1", "--quant-noise-pq"),
        ("--dummy-a2a", "--dummy-a2a"),
        ("--moe-expert-parallel 2", "--moe-expert-parallel"),
        ("--moe-expert-parallel 3 --distributed-world-size 2", "--moe-expert-parallel"),
    ],
)
def test_what_cannot_work_is_refused_by_name(pairs, tmp_path, flags, named):
    output = run("train", pairs, MOE, flags, "--save-dir", tmp_path, fails=True)
    assert "Traceback" not in output
    assert re.match(f"fairseq-train: .*{named}", output.splitlines()[-1])


def _architecture(flags):
    from fairseq import options

    sys.argv = ["fairseq-train", "data", *flags.split()]
    arguments = vars(options.parse_args_and_arch(options.get_training_parser()))
    return {key: value for key, value in arguments.items() if re.match("(en|de)coder_(?!moe)", key)}


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        ("transformer_moe_base", "transformer"),
        ("transformer_moe_big", "transformer_vaswani_wmt_en_de_big"),
        ("transformer_moe_iwslt_de_en", "transformer_iwslt_de_en"),
        ("transformer_lm_moe_gpt3_xl", "transformer_lm_gpt3_xl"),
    ],
)
def test_an_architecture_has_its_stock_sizes(fairseq, ours, stock):
    assert call(_architecture, f"--arch {ours}") == call(_architecture, f"--arch {stock}") != {}


@pytest.mark.slow
def test_the_frequencies_place_the_experts(trained):
    flags = "--moe-freq 1 --decoder-moe-freq 2 --alternate-ffn-embed-dim 6 --max-update 1"
    weights = load(trained(flags)[0])["model"]
    assert [name for name in weights if "w_in" in name] == [
        "decoder.layers.1.moe_layer.experts.w_in"
    ]
    widths = [len(value) for name, value in weights.items() if name.endswith("fc1.weight")]
    assert widths == [6, 6, 24]


def _layer_outputs(options, training, x, padding):
    """The layer's output [time, batch, D], each expert's [..., E, D], and the gates [..., E]."""
    from moe_integrations.fairseq.config import MoEConfig
    from moe_integrations.fairseq.layer import MoELayer

    torch.manual_seed(0)
    layer = MoELayer(MoEConfig(moe_expert_count=4, **options), 8, 5, 1, activation="relu")
    layer.to_empty(device="cpu").double().train(training).reset_parameters()
    with torch.no_grad():
        own = layer.experts
        hidden = F.relu(torch.einsum("tbd,ehd->tbeh", x, own.w_in) + own.bias_in)
        every = torch.einsum("tbeh,edh->tbed", hidden, own.w_out) + own.bias_out
        return layer(x, padding), every, (x @ layer.router.weight.T).softmax(-1)


def mixture(options, training=True, tokens=4000):
    """The weights [tokens, E] that the layer gave its experts, and the gates, best first."""
    x = 2 * torch.randn(tokens, 1, 8, dtype=torch.float64)
    y, every, gates = call(_layer_outputs, options, training, x, None)
    weights = torch.linalg.lstsq(every[:, 0].mT, y[:, 0, :, None], driver="gelsd").solution[..., 0]
    gates, order = gates[:, 0].sort(descending=True)
    return weights.gather(1, order).round(decimals=9), gates


def close(actual, expected, tolerance=1e-7):
    expected = torch.as_tensor(expected, dtype=torch.float64).expand_as(actual)
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=0)


def test_padding_is_not_routed(fairseq):
    x, padding = torch.randn(5, 3, 8, dtype=torch.float64), torch.arange(15).view(3, 5) % 4 == 0
    y, every, gates = call(_layer_outputs, {"moe_top1_expert": True}, True, x, padding)
    best = gates.where(gates == gates.amax(-1, keepdim=True), 0)
    close(y, torch.einsum("tbe,tbed->tbd", best, every) * ~padding.T[..., None])


def test_output_masking_drops_in_training_and_scales_in_evaluation(fairseq):
    weights, gates = mixture({"moe_eom": 0.2, "moe_fom": 0.5}, training=False, tokens=9)
    close(weights[:, :2], 0.4 * F.normalize(gates[:, :2], p=1))
    for option, both in (("moe_eom", 0.49), ("moe_fom", 0.7)):
        weights, gates = mixture({option: 0.3})
        kept = weights[:, :2] != 0
        close(weights[:, :2], kept * F.normalize(gates[:, :2], p=1))
        close(kept.double().mean(0), 0.7, 0.03)
        close(kept.all(1).double().mean(), both, 0.03)


def test_the_second_expert_is_sampled_by_its_gate(fairseq):
    weights, gates = mixture({"moe_second_expert_policy": "sampling"})
    assert (weights[:, 0] > 0).all()
    close((weights[:, 1:] > 0).double().mean(0), F.normalize(gates[:, 1:], p=1).mean(0), 0.03)


@pytest.mark.parametrize("before", [False, True])
def test_the_second_expert_is_kept_at_random_and_weights_are_normalised(fairseq, before):
    options = {"moe_normalize_gate_prob_before_dropping": before}
    weights, gates = mixture(options | {"moe_second_expert_policy": "random"})
    kept, pair = weights[:, :2] != 0, F.normalize(gates[:, :2], p=1)
    close(weights[:, :2], kept * pair if before else F.normalize(kept * pair, p=1))
    close(kept[:, 1].double().mean(), 2 * (pair if before else gates)[:, 1].mean(), 0.03)


def test_the_evaluation_capacity_is_a_share_of_the_tokens(fairseq):
    options = {"moe_eval_capacity_token_fraction": 0.11}
    assert mixture(options, False, 150)[0].count_nonzero() == 4 * math.ceil(0.11 * 150)
    assert mixture(options, True, 150)[0].count_nonzero() == 300
