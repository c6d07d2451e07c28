"""Makes `import tutel` give this adapter, for programs that cannot be edited."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

# Tutel's modules, parents first, and ours whose names each one gets.
_MODULES = {
    "tutel": None,
    "tutel.moe": "moe",
    "tutel.net": "net",
    "tutel.system": "system",
    "tutel.impls": None,
    "tutel.impls.communicate": "net",
    "tutel.impls.fast_dispatch": "dispatch",
    "tutel.impls.losses": "dispatch",
    "tutel.impls.moe_layer": "layer",
    "tutel.experts": None,
    "tutel.experts.ffn": "experts",
    "tutel.experts.llama_ffn": "experts",
    "tutel.gates": None,
    "tutel.gates.cosine_top": "gates",
    "tutel.gates.top": "gates",
    "tutel.checkpoint": None,
    "tutel.checkpoint.gather": "checkpoint.gather",
    "tutel.checkpoint.scatter": "checkpoint.scatter",
    "tutel.launcher": None,
    "tutel.launcher.run": "launcher.run",
}


def install() -> None:
    """From now on, in this process, `tutel` and its submodules are ours. It is safe to repeat."""
    if "tutel" in sys.modules:
        if getattr(sys.modules["tutel"].__spec__, "origin", None) == __name__:
            return
        raise ValueError("tutel has been imported already; call install() before that import")
    for name, ours in _MODULES.items():
        if ours is None:
            module = module_from_spec(ModuleSpec(name, None, origin=__name__, is_package=True))
        else:
            module = importlib.import_module(f"moe_integrations.tutel.{ours}")
        sys.modules[name] = module
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
