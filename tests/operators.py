"""Records the operators that a block calls."""

from torch.utils._python_dispatch import TorchDispatchMode


class Operators(TorchDispatchMode):
    """Records (name, arguments, result) of every operator."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator.name(), args, result := operator(*args, **(kwargs or {}))))
        return result

    @property
    def names(self):
        return {name for name, *_ in self.calls}

    def arguments_of(self, name):
        return [args for called, args, _ in self.calls if called == f"moe_integrations::{name}"]
