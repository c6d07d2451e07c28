"""`mpirun ... python -m moe_integrations.tutel.launcher.run [-m] PROGRAM [ARGUMENTS]`

MPI starts this once on each host, and it starts LOCAL_SIZE ranks there with torchrun.
"""

import os
import sys

from moe_integrations._toolkit.ranks import launched_ranks


def main() -> None:
    host, hosts, _ = launched_ranks()
    if len(sys.argv) < 2 or (hosts > 1 and "MASTER_ADDR" not in os.environ):
        sys.exit(
            "usage: MASTER_ADDR=<first host> LOCAL_SIZE=<ranks a host> ... [-m] PROGRAM [ARGUMENTS]"
        )
    options = {
        "nnodes": hosts,
        "node-rank": host,
        "nproc-per-node": os.environ.get("LOCAL_SIZE", 1),
        "master-addr": os.environ.get("MASTER_ADDR", "127.0.0.1"),
        "master-port": os.environ.get("MASTER_PORT", 23232),
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    program = sys.argv[1:] if sys.argv[1] == "-m" else ["--no-python", *sys.argv[1:]]
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *flags, *program])


if __name__ == "__main__":
    main()
