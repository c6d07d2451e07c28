"""A checkpoint does not know its layout, and a bad one changes nothing."""

import os
import pickle
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from moe_integrations import MoE, full_state_dict, parallelize
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from moe_recipes import cli
from tests.checkpoint.halves import build, first_half, optimizers_of, second_half, train
from tests.models import KINDS, Net, assert_same
from tests.parallel.layouts import Stage
from tests.ranks import here, run_ranks
from tests.samples import SAMPLES

SLICED = [
    (2, {"expert_parallel": 1, "expert_slices": 2}),
    (4, {"expert_parallel": 1, "expert_slices": 4}),
    (4, {"expert_parallel": 1, "expert_slices": 2, "fsdp": True}),
]


@pytest.mark.slow_except("built-in-3-{}")
@pytest.mark.parametrize(
    ("kind", "ranks", "options"),
    [
        *((kind, 3, {}) for kind in KINDS),
        ("built-in", 3, {"expert_parallel": 1, "expert_slices": 3}),
        ("built-in", 6, {"expert_parallel": 1, "expert_slices": 2, "fsdp": True}),
    ],
    ids=str,
)
def test_training_goes_on_in_any_layout_as_if_never_stopped(kind, ranks, options, tmp_path):
    train(unstopped := build(kind, 0), optimizers_of(unstopped, 0.05), range(4))
    assert unstopped[1].router.selection_bias.any()
    run_ranks(ranks, first_half, ranks, kind, options, tmp_path)
    assert_same(second_half(0, 1, kind, None, tmp_path), unstopped.state_dict())
    layouts = [(2, {}), (4, {}), (4, {"expert_parallel": 2, "fsdp": True})]
    for size, layout in layouts + SLICED * (kind == "built-in"):
        state = run_ranks(size, second_half, size, kind, layout, tmp_path)[0]
        assert_same(state, unstopped.state_dict())


def stages(rank, path):
    mesh = dist.device_mesh.init_device_mesh(here().type, (2, 2), mesh_dim_names=("pp", "dp"))
    stage = parallelize(Stage(rank // 2), mesh=mesh["dp"])
    save_checkpoint(path, stage)
    load_checkpoint(path, stage)


def test_pipeline_stages_make_one_checkpoint_that_merges(tmp_path, capsys):
    run_ranks(4, stages, tmp_path / "saved")
    cli.main(["checkpoint", "merge", str(tmp_path / "saved"), str(tmp_path / "one.safetensors")])
    assert_same(load_file(tmp_path / "one.safetensors"), dict(Net().state_dict()), 0)
    cli.main(["checkpoint", "inspect", str(tmp_path / "saved")])
    assert "'layers.1.experts.w_in' [24, 48, 7] float64, blocks: 4" in capsys.readouterr().out


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_opens(version):
    layer = MoE(2, 2, 2)
    optimizer = torch.optim.AdamW(layer.parameters())
    assert load_checkpoint(SAMPLES / f"checkpoint-v{version}", layer, optimizer) == {"step": 1}
    assert layer.experts.w_in.flatten().tolist() == list(range(16))
    assert optimizer.param_groups[0]["lr"] == 0
    state = optimizer.state[layer.experts.w_in]
    assert state["step"] == 1
    torch.testing.assert_close(state["exp_avg"], layer.experts.w_in.detach() / 10)


class Counter(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_tied_weights_extra_state_and_saving_over_a_checkpoint(tmp_path):
    def model():
        layers = nn.Sequential(Counter(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
        layers[1].weight = layers[0].weight
        return layers

    save_checkpoint(tmp_path, model())
    saved, loaded = model(), model()
    saved[0].count = 5
    saved(torch.randn(3, 2))
    save_checkpoint(tmp_path, saved)
    load_checkpoint(tmp_path, loaded)
    assert_same(loaded.state_dict(), saved.state_dict(), 0)
    assert len(list(tmp_path.glob("tensors-*"))) == 1


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-40])


def flip_a_weight(file):
    data = bytearray(file.read_bytes())
    data[data.index(Net(1).layers[1].experts.w_in[-1, -1].detach().numpy().tobytes())] ^= 1
    file.write_bytes(data)


def newer(file):
    torch.save(torch.load(file, weights_only=True) | {"version": 3}, file)


DAMAGE = {
    "truncated data": ("*/__1_0.distcp", cut_short, "is truncated"),
    "a flipped bit": ("*/__1_0.distcp", flip_a_weight, "is damaged: model.layers.1.experts.w_in"),
    "missing data": ("*/__1_0.distcp", Path.unlink, "is missing"),
    "truncated metadata": ("*/.metadata", cut_short, "Cannot read"),
    "truncated manifest": ("manifest.pt", cut_short, "is damaged"),
    "no manifest": ("manifest.pt", Path.unlink, "is not a checkpoint"),
    "foreign": ("manifest.pt", lambda file: torch.save({"a": 1}, file), "is not the manifest"),
    "newer": ("manifest.pt", newer, "has format 3"),
    "code in the metadata": (
        "*/.metadata",
        lambda file: file.write_bytes(pickle.dumps(Payload(file.with_name("ran")))),
        "would run posix.mkdir",
    ),
    "code in the manifest": (
        "manifest.pt",
        lambda file: torch.save(Payload(file.with_name("ran")), file),
        "would run code",
    ),
}


def damaged(rank, path, damage):
    glob, spoil, message = DAMAGE[damage]
    save_checkpoint(path / "good", parallelize(Net(1)))
    file = path / "bad" / next((path / "good").glob(glob)).relative_to(path / "good")
    if rank == 1:  # Only this rank sees the damage.
        shutil.copytree(path / "good", path / "bad")
        spoil(file)
    model = parallelize(Net())
    with pytest.raises(ValueError, match=message) as raised:
        load_checkpoint(path / ("good", "bad")[rank], model)
    assert str(file) in str(raised.value)
    assert not file.with_name("ran").exists()
    assert_same(full_state_dict(model), {} if rank else Net().state_dict(), 0)


@pytest.mark.slow_except("truncated data", "truncated manifest")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_checkpoint_raises_on_every_rank_and_names_the_file(damage, tmp_path):
    run_ranks(2, damaged, tmp_path, damage)


def test_what_does_not_fit_is_refused(tmp_path):
    layer = MoE(3, 4, 2, bias=True)
    save_checkpoint(path := tmp_path / "saved", layer, torch.optim.SGD(layer.experts.parameters()))
    for message, *arguments in [
        (r"w_in has shape \[2, 8, 3\].*needs \[2, 10, 3\]", MoE(3, 5, 2, bias=True)),
        ("has no model.shared.w_in", MoE(3, 4, 2, bias=True, shared_hidden_dim=1)),
        ("bias_in.*which the model lacks", MoE(3, 4, 2)),
        ("did not hold router.weight", layer, torch.optim.SGD(layer.parameters())),
        ("is on the meta device", MoE(3, 4, 2, device="meta")),
    ]:
        with pytest.raises(ValueError, match=message):
            load_checkpoint(path, *arguments)
    with pytest.raises(TypeError, match="extra holds an object"):
        save_checkpoint(path, layer, extra=Payload(tmp_path / "ran"))
    with pytest.raises(ValueError, match="holds 'saved' and no checkpoint"):
        save_checkpoint(tmp_path, layer)


def killed(rank, path, victim, moment):
    save_checkpoint(path, parallelize(Net(0)), extra="old")
    model = parallelize(Net(1))
    if rank == victim:
        owner, name = {"writing": (os, "fsync"), "committing": (shutil, "move")}[moment]
        setattr(owner, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises((RuntimeError, OSError)):
        save_checkpoint(path, model, extra="new")


@pytest.mark.slow_except("0-writing")
@pytest.mark.parametrize(("victim", "moment"), [(0, "writing"), (1, "writing"), (0, "committing")])
def test_a_kill_during_a_save_leaves_the_previous_checkpoint(victim, moment, tmp_path):
    assert run_ranks(2, killed, tmp_path, victim, moment, may_die=[victim])[victim] == "exit -9"
    net = Net(2)
    assert load_checkpoint(tmp_path, net) == "old"
    assert_same(net.state_dict(), Net(0).state_dict(), 0)
    save_checkpoint(tmp_path, net)
    assert len(list(tmp_path.glob("tensors-*"))) == 1


def test_a_background_save_leaves_the_gpus_alone(tmp_path, monkeypatch):
    """A new thread's device is GPU 0, so asking for its stream would open a context there."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", stream := mock.Mock(side_effect=RuntimeError))
    save_checkpoint(tmp_path, Net(), background=True).result()
    stream.assert_not_called()
