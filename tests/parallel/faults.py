"""What several files of tests about failing ranks share."""

import pytest

from moe_integrations import (
    serve_experts,
    shard_experts,
)
from tests.models import Net, tokens


def raises(message, kind=ValueError):
    return pytest.raises(kind, match=message)


def failing_while_serving(rank):
    net = Net()
    shard_experts(net)

    def evaluate():
        with serve_experts(net):
            if rank == 1:
                raise KeyError("mine")
            net(tokens(3, 0))

    with raises("mine", KeyError) if rank else raises(r"ranks \[1\] raised"):
        evaluate()
    with serve_experts(net):
        net(tokens(3, 0))
