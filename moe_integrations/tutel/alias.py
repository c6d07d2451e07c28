"""Makes `import tutel` give this adapter, for programs that cannot be edited."""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

from moe_integrations._patching import StandIn

# Tutel's modules, parents first, and ours whose names each one gets.
_MODULES = {
    "tutel": None,
    "tutel.moe": "moe",
    "tutel.net": "net",
    "tutel.system": "system",
    "tutel.impls": None,
    "tutel.impls.communicate": "net",
    "tutel.impls.fast_dispatch": "dispatch",
    "tutel.impls.jit_compiler": "kernels",
    "tutel.impls.losses": "dispatch",
    "tutel.impls.moe_layer": "layer",
    "tutel.jit_kernels": None,
    "tutel.jit_kernels.gating": "dispatch",
    "tutel.jit_kernels.sparse": "kernels",
    "tutel.experts": None,
    "tutel.experts.ffn": "experts",
    "tutel.experts.llama_ffn": "experts",
    "tutel.gates": None,
    "tutel.gates.cosine_top": "gates",
    "tutel.gates.top": "gates",
    "tutel.checkpoint": None,
    "tutel.launcher": None,
}
# These get our folders of the same names, since `python -m` cannot run a module under an alias.
_WITH_COMMANDS = ("tutel.checkpoint", "tutel.launcher")
# Each of these modules has a second name for its class.
_SECOND_NAMES = {
    "tutel.experts.ffn": ("ExpertModule", "FusedExpertsNetwork"),
    "tutel.experts.llama_ffn": ("ExpertModule", "LlamaFFNNetwork"),
    "tutel.gates.cosine_top": ("Gate", "CosineTopKGate"),
    "tutel.gates.top": ("Gate", "LinearTopKGate"),
}


def install() -> None:
    """From now on `tutel` is ours, in this process and in its children. It is safe to repeat."""
    if "tutel" in sys.modules:
        if getattr(sys.modules["tutel"].__spec__, "origin", None) == __name__:
            return
        raise ValueError("tutel has been imported already; call install() before that import")
    for name, ours in _MODULES.items():
        if ours is None:
            module = module_from_spec(ModuleSpec(name, None, origin=__name__, is_package=True))
        else:
            module = importlib.import_module(f"moe_integrations.tutel.{ours}")
        if name in _WITH_COMMANDS:
            module.__path__.append(str(Path(__file__).with_name(name.partition(".")[2])))
        if name in _SECOND_NAMES:
            second, first = _SECOND_NAMES[name]
            module = StandIn(module, **{second: getattr(module, first)})
        sys.modules[name] = module
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    _reach_children()


def _reach_children() -> None:
    """multiprocessing hands `sys.path` on, and any other Python reads PYTHONPATH."""
    folder = str(Path(__file__).with_name("on_path"))
    sys.path.insert(0, folder)
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([folder, *filter(None, others)]))
