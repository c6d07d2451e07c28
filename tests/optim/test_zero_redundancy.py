"""Our ZeroRedundancyOptimizer trains as the optimizer inside it does. torch's is refused."""

import pytest
import torch
from torch.distributed import optim as torch_optim

from moe_integrations import full_state_dict, parallelize
from moe_integrations.optim import ZeroRedundancyOptimizer
from tests.lightning.modules import UNEVEN, Module, fit
from tests.models import LR, assert_same, layer_with
from tests.optim.spread import resumed, train
from tests.ranks import run_ranks


@pytest.mark.slow_except("2-built-in-{}")
@pytest.mark.parametrize(
    ("ranks", "kind", "layout"),
    [(2, "built-in", {}), (4, "listed", {"expert_parallel": 2})],
    ids=str,
)
def test_it_keeps_each_state_once_and_resumes_as_one_process(ranks, kind, layout, tmp_path):
    run_ranks(ranks, resumed, ranks, kind, layout, tmp_path)


class Spread(Module):
    def configure_optimizers(self):
        optimizer = ZeroRedundancyOptimizer(
            self.parameters(), torch.optim.SGD, self, lr=LR, momentum=0.5
        )
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.slow
def test_under_lightning():
    sizes = (4, 5), (8,)
    state = run_ranks(2, fit, sizes, {"expert_parallel": 1}, Spread)[0][0]
    assert_same(state, fit(None, sizes)[0])


class Mixing(Module):
    def configure_optimizers(self):
        return torch_optim.ZeroRedundancyOptimizer(self.parameters(), torch.optim.SGD)


def with_torch_s(rank):
    model, advice = parallelize(layer_with("built-in")), "Use moe_integrations.optim.Zero"
    optimizer = torch_optim.ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD)
    with pytest.raises(ValueError, match=advice):
        train(model, optimizer, [0], rank, 2)
    assert_same(full_state_dict(model), {} if rank else layer_with("built-in").state_dict(), 0)
    with pytest.raises(ValueError, match=advice):
        fit(rank, UNEVEN[:2], kind=Mixing)

    for dense in (model.module.router, model := parallelize(layer_with("built-in"), 1)):
        optimizer = torch_optim.ZeroRedundancyOptimizer(dense.parameters(), torch.optim.SGD)
        train(model, optimizer, [0], rank, 2)  # All ranks hold copies of these.


def test_torch_s_is_refused_before_it_mixes_experts():
    run_ranks(2, with_torch_s)
