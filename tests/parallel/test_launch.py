"""Launchers, and layouts at sizes that this machine cannot run."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from moe_integrations import MoE, add_aux_loss, init_distributed, shard_experts
from moe_integrations.parallel import launch, shard
from moe_integrations.parallel.layout import Needs, node_size
from tests.models import Net, tokens
from tests.ranks import free_port, run_ranks
from tests.tutel.program import PROGRAM as TUTEL_PROGRAM

VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    "PALS": ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID"),
    "SLURM": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}


def launched(rank, launcher):
    dist.destroy_process_group()
    for name in VARIABLES["torchrun"]:
        del os.environ[name]
    os.environ.update(zip(VARIABLES[launcher], map(str, (rank, 2, rank)), strict=True))
    world = init_distributed("cpu", timeout_minutes=0.5)
    dist.all_reduce(total := torch.tensor(rank + 1))
    return (*world, total.item())


@pytest.mark.parametrize("launcher", VARIABLES)
def test_each_launcher_s_variables(launcher):
    assert run_ranks(2, launched, launcher) == [(r, 2, r, torch.device("cpu"), 3) for r in range(2)]


def bound(rank, folder):
    launch._NUMA_NODES, cores = folder, sorted(os.sched_getaffinity(0))
    for node, core in enumerate((cores[0], cores[-1])):
        (folder / f"node{node}" / f"cpu{core}").mkdir(parents=True, exist_ok=True)
    init_distributed("cpu", bind_numa=True)
    assert os.sched_getaffinity(0) == {cores[0] if rank < 2 else cores[-1]}


def test_ranks_are_bound_to_numa_nodes_in_order(tmp_path):
    run_ranks(4, bound, tmp_path)


PROGRAM = """
import torch
from moe_integrations import MoE, add_aux_loss, clip_grad_norm_, init_distributed, parallelize

world = init_distributed("cpu", timeout_minutes=1)
torch.manual_seed(0)
model = parallelize(MoE(4, 3, 2, dtype=torch.float64))
x = torch.randn(6, 4, dtype=torch.float64).chunk(world.size)[world.rank]
add_aux_loss(model, model(x).square().mean()).backward()
norm = clip_grad_norm_(model, 1.0)
if world.rank == 0:
    print(world.size, f"{norm:.10f}")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def mpirun(processes, *command, **variables):
    if shutil.which("ompi_info") is None:
        pytest.skip("Open MPI is not installed")
    local = ["--oversubscribe", "--mca", "btl", "self", "--mca", "oob_tcp_if_include", "lo"]
    root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    variables |= root | {"MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    command = ["mpirun", "-n", str(processes), *local, sys.executable, *command]
    return subprocess.check_output(command, env=os.environ | variables, text=True, timeout=200)


@pytest.mark.slow
def test_a_run_under_open_mpi_equals_one_without_a_launcher():
    size, norm = mpirun(2, "-c", PROGRAM).split()[-2:]
    alone = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split()[-2:]
    assert (size, alone) == ("2", ["1", norm])


@pytest.mark.slow
def test_tutel_s_launcher_under_open_mpi(tmp_path):
    (program := tmp_path / "program.py").write_text(TUTEL_PROGRAM)
    command = ["-m", "moe_integrations.tutel.launcher.run", "-m", "moe_integrations.tutel", program]
    assert "experts: 2" in mpirun(1, *command, LOCAL_SIZE="2")


def test_auto_keeps_the_exchange_within_a_host():
    hosts = [host for host in "abcd" for _ in range(6)]
    assert Needs(24, [48], [64], 1).choose("auto", 1, hosts) == 6
    assert Needs(24, [48, 8], [64], 1).choose("auto", 1, hosts) == 2
    assert Needs(24, [48], [64], 1).choose("auto", 2, hosts) == 3
    assert Needs(24, [48], [64], 1).choose("auto", 4, hosts) == 1
    assert (node_size(hosts, 24, 1, None), node_size(hosts, 6, 1, None)) == (6, None)


def among_1024(_):
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=517, world_size=1024, store=FakeStore())
    shard.from_every_rank = lambda mine, _: [(f"host{r // 8}", *mine[1:]) for r in range(1024)]
    layer, groups = MoE(4096, 2048, 256, 8, device="meta"), dist.get_pg_count()
    layout = shard_experts(layer, 128, 2, two_level=True)
    assert (layout.replicas, layout.ranks_per_node, layer.experts.w_in.shape) == (
        4,
        8,
        (2, 2048, 4096),
    )
    assert layout.members("replicas") == (5, 261, 517, 773)
    assert dist.get_process_group_ranks(layout.group("rail")) == list(range(517, 768, 8))
    assert dist.get_pg_count() - groups < 1024


def test_a_layout_of_1024_ranks():
    run_ranks(1, among_1024)


def reads(rank, options):
    """Counts the reads of a tensor's values outside the kernels, for which a GPU would wait."""
    net, counts = Net(capacity_factor=1.0).layers[0], {}
    shard_experts(net, **options)
    for _ in range(2):  # In these passes the ranks also compare their weights.
        add_aux_loss(net, net(tokens(9, rank)).sum()).backward()

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name, result = getattr(function, "__name__", ""), function(*args, **(kwargs or {}))
            inputs = torch.utils._pytree.tree_leaves((args, kwargs))
            on_host = any(getattr(t, "on_host", False) for t in inputs)
            waits = ("cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__index__")
            if name in waits and not on_host:
                counts[phase] = counts.get(phase, 0) + 1
            if name == "cpu" or on_host:
                for tensor in torch.utils._pytree.tree_leaves(result):
                    tensor.__dict__.update(on_host=True) if isinstance(
                        tensor, torch.Tensor
                    ) else None
            return result

    with Reads():
        phase = "forward"
        loss = add_aux_loss(net, net(tokens(9, rank).requires_grad_()).sum())
    phase = "backward"
    with torch.profiler.profile() as profile:
        loss.backward()

    def outside_kernels(event):
        return event is None or (
            not event.name.startswith("moe_integrations::") and outside_kernels(event.cpu_parent)
        )

    scalars = [
        e
        for e in profile.events()
        if e.name in ("aten::item", "aten::nonzero") and outside_kernels(e)
    ]
    return counts["forward"], len(scalars)


@pytest.mark.slow_except("{}")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "expert_parallel": 2,
            "expert_slices": 2,
            "chunks": 2,
            "two_level": True,
            "ranks_per_node": 2,
        },
    ],
    ids=str,
)
def test_one_read_from_the_device_in_forward_and_none_in_backward(options):
    assert run_ranks(4, reads, options) == [(1, 0)] * 4
