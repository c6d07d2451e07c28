import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

# Tests run more threads than there are cores, so a thread that spins holds up the one it waits for.
# OpenMP's spin at barriers, and gloo's on the lock of a sender that it has just preempted.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # It is read when torch is imported.
if sys.platform == "linux":
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Or it compiles a probe of each vector set.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Or it starts a pool of workers.

import torch

from tests import ranks

pytest.register_assert_rewrite("tests.parallel.layouts")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Turns a function's `slow_except` into `slow` on each of its other cases."""
    cases = yield
    if isinstance(cases, list) and cases and (marker := cases[0].get_closest_marker("slow_except")):
        unknown = set(marker.args) - {case.callspec.id for case in cases}
        assert not unknown, f"{cases[0].originalname} has no cases {unknown}"
        for case in cases:
            if case.callspec.id not in marker.args:
                case.add_marker("slow")
    return cases


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all that the frameworks have imported.


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def reused_ranks():
    """For a file whose cases change no global state of their ranks."""
    with ranks.reused():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_skip_in_ci((yield), excused=item.get_closest_marker("hardware"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield), excused=False)


def _fail_skip_in_ci(report, excused):
    """CI installs every optional part, so only missing hardware may skip a test there."""
    if report.skipped and os.environ.get("CI") and not excused:
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[-1]}"
    return report
