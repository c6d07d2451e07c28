"""The central promise: any layout trains to the weights of one process."""

import pytest

from tests.parallel.layouts import check_layout, check_pipeline, variants

pytestmark = pytest.mark.usefixtures("reused_ranks")


@pytest.mark.parametrize(("ranks", "options"), list(variants()))
def test_equals_one_process(ranks, options):
    check_layout(ranks, options)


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
