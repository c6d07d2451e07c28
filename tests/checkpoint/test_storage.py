"""Damaged files, full disks, other jobs and URLs lose no work."""

import concurrent.futures
import contextlib
import copy
import os
import random
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch

from moe_integrations import MoE, full_state_dict, parallelize
from moe_integrations.checkpoint import draft, load_checkpoint, save, save_checkpoint
from moe_integrations.checkpoint.archives import check_archive
from moe_integrations.checkpoint.location import Location
from tests.checkpoint.stores import full_disk, serve_bucket
from tests.models import Net, assert_same
from tests.ranks import _context, run_ranks
from tests.samples import SAMPLES

FLIPS = 40


def flips(file, count=FLIPS):
    """Flips one random bit of `file` at a time."""
    whole, draw = file.read_bytes(), random.Random(0)
    for _ in range(count):
        data = bytearray(whole)
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        file.write_bytes(data)
        yield


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("version", "name"),
    [(1, "*/__1_0.distcp"), (2, "*/__1_0.distcp"), (2, "*/.metadata"), (2, "manifest.pt")],
)
def test_after_a_flipped_bit_all_loads_rightly_or_nothing_changes(version, name, tmp_path):
    def load(layer):
        optimizer = torch.optim.AdamW(layer.parameters())
        extra = load_checkpoint(path, layer, optimizer)
        return extra, repr([layer.state_dict(), optimizer.state_dict()])

    path = shutil.copytree(SAMPLES / f"checkpoint-v{version}", tmp_path / "saved")
    expected, errors = load(MoE(2, 2, 2)), []
    for _ in flips(file := next(path.glob(name))):
        layer = MoE(2, 2, 2)
        before = copy.deepcopy(layer.state_dict())
        try:
            assert load(layer) == expected
        except ValueError as error:
            errors.append(str(error))
            assert_same(layer.state_dict(), before, 0)
    assert errors
    assert all(str(file) in error for error in errors)


def test_an_archive_is_refused_if_a_tensor_passes_for_a_folder(tmp_path):
    torch.save(torch.ones(4), file := tmp_path / "a.pt")
    data = bytearray(file.read_bytes())
    data[data.rindex(b"a/data/0") - 8] ^= 0x10  # Its attributes, in the archive's directory.
    file.write_bytes(data)
    with pytest.raises(ValueError, match="a.pt' is damaged"):
        check_archive(Location.of(file))


def test_a_checkpoint_opens_though_torch_was_told_to_write_no_crcs(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        save_checkpoint(tmp_path, Net(0), extra=7)
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_checkpoint(tmp_path, Net(1)) == 7


@pytest.mark.parametrize("url", [False, True])
def test_a_job_that_saves_during_another_s_save_leaves_a_whole_checkpoint(
    url, tmp_path, monkeypatch
):
    serve_bucket(tmp_path)
    path, models = "bucket://run" if url else tmp_path, [Net(0), Net(1)]
    second = threading.Thread(target=lambda: save_checkpoint(path, models[1], extra=1))

    def commit_after_the_second(*arguments):
        monkeypatch.undo()
        second.start()
        second.join(None if url else 0.5)  # Locally it waits for this one.
        draft.commit(*arguments)

    monkeypatch.setattr(save, "commit", commit_after_the_second)
    save_checkpoint(path, models[0], extra=0)
    second.join()
    last = load_checkpoint(path, loaded := Net(2))
    assert last == (0 if url else 1)
    assert_same(loaded.state_dict(), models[last].state_dict(), 0)
    assert len(list(tmp_path.rglob("tensors-*"))) == 1


def running_out_of_room(rank, path, where):
    save_checkpoint(path, model := parallelize(Net(0)), extra="old")
    full, room = {"blocks": (1, 20_000), "manifest": (0, 2**21)}[where]
    with (
        full_disk(room) if rank == full else contextlib.nullcontext(),
        pytest.raises((OSError, ValueError), match=f"{path}.*File too large"),
    ):
        save_checkpoint(path, model, extra=torch.ones(2**20))


@pytest.mark.parametrize("where", ["blocks", "manifest"])
def test_a_failed_save_names_the_cause_and_removes_its_files(where, tmp_path):
    run_ranks(2, running_out_of_room, tmp_path, where)
    assert len(list(tmp_path.glob("tensors-*"))) == 1
    assert load_checkpoint(tmp_path, Net()) == "old"


def ending_with_a_background_save(folder, room, asks):
    sys.stderr = (folder / "errors").open("w")
    with full_disk(room):
        saving = save_checkpoint(folder / "saved", Net(), background=True)
        saving.exception() if asks else concurrent.futures.wait([saving])


@pytest.mark.parametrize(
    ("room", "asks", "code"), [(20_000, False, 1), (20_000, True, 0), (2**30, False, 0)]
)
def test_a_last_background_save_that_fails_unseen_fails_the_process(room, asks, code, tmp_path):
    job = _context.Process(target=ending_with_a_background_save, args=(tmp_path, room, asks))
    job.start()
    job.join(60)
    assert job.exitcode == code
    assert ("File too large" in (tmp_path / "errors").read_text()) == bool(code)
    assert len(list(tmp_path.rglob("tensors-*"))) == (room == 2**30)


def at_a_url(rank, folder):
    os.chdir(folder)
    serve_bucket(folder / "store")
    for seed in (0, 1):
        save_checkpoint("bucket://runs/a", parallelize(Net(seed)), background=True).result()
    load_checkpoint("bucket://runs/a", model := parallelize(Net(2)))
    with pytest.raises(ValueError, match="not on a file system that all ranks share"):
        save_checkpoint("memory://runs/a", model)
    return full_state_dict(model)


def test_ranks_save_to_a_url_and_load_from_it(tmp_path):
    assert_same(run_ranks(2, at_a_url, tmp_path)[0], Net(1).state_dict(), 0)
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    assert len(list(tmp_path.glob("store/runs/a/tensors-*"))) == 1


@pytest.mark.parametrize("path", ["memory://runs/b", "~/b", "a::b [1]"])
def test_a_path_means_what_the_user_meant(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for seed in (0, 1):
        save_checkpoint(path, Net(seed), extra={"data": Path("a.txt")})
    model = Net(2)
    assert load_checkpoint(path, model) == {"data": Path("a.txt")}
    assert_same(model.state_dict(), Net(1).state_dict(), 0)
    made = {"memory://runs/b": [], "~/b": ["home"]}.get(path, [path])
    assert [inner.name for inner in tmp_path.iterdir()] == made


def test_a_url_in_a_path_object_is_refused():
    with pytest.raises(ValueError, match="has lost a slash"):
        save_checkpoint(Path("memory://runs/c"), Net())
