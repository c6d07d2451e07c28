"""Two nodes on one machine: network namespaces, joined by a link of limited speed."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

INTERFACE = "link0"
_ADDRESSES = ("10.99.0.1", "10.99.0.2")  # They exist only inside the namespaces.
_SECONDS = 900
_LOOPBACK = ("", "")  # Two nodes that are no namespaces.


def nodes_for(megabits: int | None) -> contextlib.AbstractContextManager[Sequence[str]]:
    """`two_nodes` or, with no speed, this machine twice."""
    return contextlib.nullcontext(_LOOPBACK) if megabits is None else two_nodes(megabits)


@contextlib.contextmanager
def two_nodes(megabits: int) -> Iterator[Sequence[str]]:
    """Yields the names of the namespaces, and removes them afterwards."""
    if not (shutil.which("ip") and shutil.which("tc") and os.geteuid() == 0):
        raise ValueError("--link makes network namespaces, which needs Linux, iproute2 and root")
    nodes = [f"moe-bench-{os.getpid()}-{node}" for node in range(2)]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            _run(f"ip netns add {node}")
            stack.callback(_run, f"ip netns delete {node}")
        _run(f"ip -n {nodes[0]} link add {INTERFACE} type veth peer {INTERFACE} netns {nodes[1]}")
        for node, address in zip(nodes, _ADDRESSES, strict=True):
            _run(f"ip -n {node} address add {address}/24 dev {INTERFACE}")
            _run(f"ip -n {node} link set {INTERFACE} up")
            _run(f"ip -n {node} link set lo up")
            shaping = f"tbf rate {megabits}mbit burst 256kb latency 50ms"
            _run(f"tc -n {node} qdisc add dev {INTERFACE} root {shaping}")
        yield nodes


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"`{command}` failed: {done.stderr}")


def run_on(nodes: Sequence[str], ranks_per_node: int, module: str, job: dict[str, Any]) -> Any:
    """Runs `python -m module JOB` on every rank, and returns the JSON that rank 0 prints."""
    size, ranks = len(nodes) * ranks_per_node, []
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": _ADDRESSES[0], "GLOO_SOCKET_IFNAME": INTERFACE}
    shared["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # A namespace has no name service to warn about.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared["MASTER_PORT"] = probe.getsockname()[1]
    if nodes == _LOOPBACK:
        shared["MASTER_ADDR"] = "127.0.0.1"
        shared["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    with contextlib.ExitStack() as stack:
        for rank in range(size):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank % ranks_per_node}
            node = nodes[rank // ranks_per_node]
            command = ["ip", "netns", "exec", node, sys.executable] if node else [sys.executable]
            process = subprocess.Popen(
                [*command, "-m", module, json.dumps(job)],
                env=os.environ | {name: str(value) for name, value in own.items()},
                stdout=subprocess.PIPE,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        output = ranks[0].communicate(timeout=_SECONDS)[0]
        if ranks[0].returncode:
            raise OSError("a rank of the benchmark failed; its error is above")
    return json.loads(output.splitlines()[-1])


def bytes_over_link() -> int:
    """Inside a namespace: the bytes that its interface has sent and received."""
    counters = Path("/sys/class/net", INTERFACE, "statistics")
    return sum(int((counters / name).read_text()) for name in ("rx_bytes", "tx_bytes"))
