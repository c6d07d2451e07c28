"""Intel's Extension for PyTorch, on request only. Intel ended its development at 2.8."""

import importlib
from importlib import metadata
from types import ModuleType

import torch
from torch import nn

__all__ = ["load", "optimize"]


def load() -> ModuleType:
    """Imports IPEX, once it is known to fit: beside another torch, it tries to end the process."""
    try:
        version = metadata.version("intel-extension-for-pytorch")
    except metadata.PackageNotFoundError:
        raise ValueError(
            "IPEX is asked for, but is not installed; install this package's `ipex` extra"
        ) from None
    if (release := version.split(".")[:2]) != torch.__version__.split(".")[:2]:
        raise ValueError(
            f"IPEX is {version}, which needs torch {'.'.join(release)}, and torch is "
            f"{torch.__version__}; install that torch, or go without IPEX"
        )
    return importlib.import_module("intel_extension_for_pytorch")


def optimize(model: nn.Module, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """`ipex.optimize` in place, for training. Every parameter stays the object that it is, so it
    may come after `parallelize`.
    """
    return load().optimize(model, optimizer=optimizer, inplace=True, weights_prepack=False)[1]
