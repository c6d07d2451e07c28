"""`patch`, and the imports that docs/patches.md says patch nothing."""

import contextlib
import copy
import inspect
from types import ModuleType

import pytest

from moe_integrations._patching import Around, patch
from tests.patches import patched_by


class Base:
    def double(self, x):
        return 2 * x


class Counter(Base):
    start = 0


def plus_start(counter, stock, x):
    return stock(x) + counter.start


def test_a_block_takes_back_own_and_inherited_attributes():
    one, other = Counter(), Counter()
    one.start = 5
    with contextlib.suppress(KeyError), patch(one, other, start=1), patch(Counter, double=None):
        assert (one.start, other.start, one.double) == (1, 1, None)
        raise KeyError
    assert (vars(one), vars(other), "double" in vars(Counter)) == ({"start": 5}, {}, False)


def test_a_missing_name_changes_nothing():
    with pytest.raises(AttributeError, match="renamed"):
        patch(counter := Counter(), start=1, renamed=2)
    assert vars(counter) == {}


def test_around_a_class_affects_the_chosen_instances():
    low, high = Counter(), Counter()
    low.start, high.start = 1, 10
    with patch(Counter, double=Around(plus_start, when=lambda counter: counter.start > 1)):
        assert (low.double(3), high.double(3), Base().double(3)) == (6, 16, 6)


def test_around_an_object_is_safe_to_repeat_and_follows_a_copy():
    counter = Counter()
    for _ in range(2):
        patch(counter, start=1, double=Around(plus_start))
    twin = copy.deepcopy(counter)
    twin.start = 10
    assert (counter.double(3), twin.double(3), Counter().double(3)) == (7, 16, 6)
    assert list(inspect.signature(counter.double).parameters) == ["x"]


def test_around_a_function_of_a_module():
    module = ModuleType("other")
    module.size = len
    with patch(module, size=Around(lambda stock, text: -stock(text))):
        assert module.size("abc") == -3
    assert module.size is len


def test_the_other_imports_patch_only_what_the_page_lists():
    for framework in ("lightning", "transformers", "peft"):
        pytest.importorskip(framework)
    parts = ("optim", "checkpoint", "tutel", "lightning", "huggingface")
    methods = "_activate_lora", "update_layer", "unload_and_optionally_merge_module"
    methods += "_get_in_out_features", "merge"
    assert patched_by(*(f"moe_integrations.{part}" for part in parts)) == {
        f"peft.tuners.lora.layer.ParamWrapper.{method}" for method in methods
    } | {"lightning.pytorch.core.saving.pl_load"}
