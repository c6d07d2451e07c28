"""From a launcher's environment to a process group and a device."""

import os
import subprocess
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from moe_integrations._checks import check_number

# The variables that hold the rank, the world size and the rank within the host. The more specific
# launchers come first, since they are often started from inside a SLURM job.
_LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "PALS": ("PALS_RANKID", "PALS_WORLD_SIZE", "PALS_LOCAL_RANKID"),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    "SLURM": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
_NUMA_NODES = Path("/sys/devices/system/node")


class World(NamedTuple):
    rank: int
    size: int
    local_rank: int
    device: torch.device


def init_distributed(
    device_type: str | None = None, *, timeout_minutes: float = 10, bind_numa: bool = False
) -> World:
    """Collective. Sets up the process group and this rank's device, unless there is a group.

    It reads the variables of torchrun, Open MPI, MPICH, PALS or SLURM; with none, the world is
    this process. Over several hosts, `mpirun` and PALS need MASTER_ADDR.

    Args:
        device_type: "cpu", "cuda" or "xpu"; by default the accelerator, if there is one.
        timeout_minutes: how long a collective waits for a rank before it raises.
        bind_numa: keep this rank on the cores of one NUMA node, in order of local rank.
    """
    check_number("timeout_minutes", timeout_minutes, 0)
    rank, size, local_rank = launched_ranks()
    if bind_numa:
        bind_to_numa_node(local_rank, local_size() or size)
    device = _device(device_type, local_rank)
    if not dist.is_initialized():
        library = dist.Backend.default_device_backend_map[device.type]
        backend = library if device.type == "cpu" else f"cpu:gloo,{device.type}:{library}"
        store = dist.HashStore() if size == 1 else None
        if store is None:
            os.environ["MASTER_ADDR"] = os.environ.get("MASTER_ADDR") or _first_host(size)
            os.environ.setdefault(
                "MASTER_PORT", str(29500 + int(os.environ.get("SLURM_JOB_ID", 0)) % 1000)
            )
        timeout = timedelta(minutes=timeout_minutes)
        dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    return World(dist.get_rank(), dist.get_world_size(), local_rank, device)


def launched_ranks() -> tuple[int, int, int]:
    """(rank, world size, rank within the host), from the environment."""
    for launcher, (rank, size, local_rank) in _LAUNCHERS.items():
        # A batch script has SLURM's rank too, but only srun's tasks have a step.
        if rank not in os.environ or (launcher == "SLURM" and size not in os.environ):
            continue
        count = next(filter(None, map(os.environ.get, (size, "PMI_SIZE", "WORLD_SIZE"))), None)
        if count is None:
            raise ValueError(f"{launcher} set {rank} but not {size}; set WORLD_SIZE yourself")
        return int(os.environ[rank]), int(count), int(os.environ.get(local_rank, 0))
    return 0, 1, 0


def local_size() -> int | None:
    """How many ranks the launcher started on this host, if it says."""
    if size := next(filter(None, map(os.environ.get, _LOCAL_SIZES)), None):
        return int(size)
    tasks, nodes = (os.environ.get(f"SLURM_STEP_NUM_{what}") for what in ("TASKS", "NODES"))
    return -(-int(tasks) // int(nodes)) if tasks and nodes else None


def _first_host(size: int) -> str:
    if local_size() == size:
        return "127.0.0.1"
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[
            0
        ]
    raise ValueError("MASTER_ADDR is not set; set it to the address of rank 0's host")


def _device(device_type: str | None, local_rank: int) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu", *([accelerator.type] if accelerator else [])]
    device_type = device_type or available[-1]
    if device_type not in available:
        raise ValueError(f"device_type is {device_type!r}; here it must be one of {available}")
    if device_type == "cpu":
        return torch.device("cpu")
    index = local_rank % torch.accelerator.device_count()  # A launcher may show a rank one device.
    torch.accelerator.set_device_index(index)
    return torch.device(device_type, index)


def bind_to_numa_node(local_rank: int, local_size: int) -> None:
    """Spreads a host's ranks evenly over its NUMA nodes, and binds every thread of this one."""
    if not _NUMA_NODES.is_dir():
        raise ValueError("bind_numa is True, but this system lists no NUMA nodes; it needs Linux")
    allowed = os.sched_getaffinity(0)
    folders = sorted(_NUMA_NODES.glob("node[0-9]*"), key=lambda folder: int(folder.name[4:]))
    nodes = [
        {int(cpu.name[3:]) for cpu in folder.glob("cpu[0-9]*")} & allowed for folder in folders
    ]
    nodes = [cores for cores in nodes if cores]
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), nodes[local_rank * len(nodes) // local_size])
