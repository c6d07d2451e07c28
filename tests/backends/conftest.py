import pytest
import torch

import moe_backends

# "cpu" is one of the rest, and tests/gpu has those for GPUs.
NAMES = [name for name in moe_backends.registered() if name.startswith(("reference", "cpu-"))]


@pytest.fixture(params=[pytest.param(1, marks=pytest.mark.slow), 2], ids=["1-thread", "2-threads"])
def threads(request):
    torch.set_num_threads(request.param)


@pytest.fixture(params=NAMES)
def backend(request, threads):
    backend = moe_backends.registered()[request.param]
    if reason := backend.unavailable_reason(torch.device("cpu")):
        if "processor lacks" in reason or "system refused" in reason:
            request.applymarker("hardware")
        pytest.skip(reason)
    return backend
