"""The central promise: any layout trains to the weights of one process."""

import pytest

from tests.parallel.layouts import check_layout, check_pipeline, variants

pytestmark = pytest.mark.usefixtures("reused_ranks")


@pytest.mark.slow_except(
    "2ranks-parallel=auto-slices=1",
    "3ranks-parallel=auto-slices=1-overlap",
    "2ranks-parallel=1-slices=1",
    "4ranks-parallel=2-slices=1-reentrant=True",
    "2ranks-parallel=1-slices=2-slice_mode=data",
    "4ranks-parallel=auto-slices=1-two-levels",
    "4ranks-parallel=2-slices=2-slice_mode=model-two-levels-overlap",
    "2ranks-parallel=2-slices=1-fsdp=True",
    "4ranks-parallel=2-slices=1-tensor_parallel=2-fsdp=True",
    "2ranks-parallel=2-slices=1-tensor_parallel=2",
    "2ranks-parallel=2-slices=1-meta=True",
)
@pytest.mark.parametrize(("ranks", "options"), list(variants()))
def test_equals_one_process(ranks, options):
    check_layout(ranks, options)


@pytest.mark.slow_except("2-{}")
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (1, {}),
        (2, {}),
        (3, {"chunks": 2}),
        (2, {"expert_parallel": 1, "expert_slices": 2}),
        (4, {"expert_parallel": 2}),
        (4, {"expert_parallel": 2, "fsdp": True}),
        (4, {"two_level": True, "ranks_per_node": 2, "chunks": 2}),
    ],
    ids=str,
)
def test_pipeline_equals_one_process(width, options):
    check_pipeline(width, options)
