"""The kernels of a Mixture-of-Experts layer, behind one small interface."""

from moe_backends.activations import ACTIVATIONS
from moe_backends.interface import Backend, KernelError
from moe_backends.records import GateGradients, GateRule, Gates, MLPParameters, Plan
from moe_backends.registry import register, registered, select

__all__ = [
    "ACTIVATIONS",
    "Backend",
    "GateGradients",
    "GateRule",
    "Gates",
    "KernelError",
    "MLPParameters",
    "Plan",
    "register",
    "registered",
    "select",
]
