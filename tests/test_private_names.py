"""Only `moe_backends/_torch.py` may use a private name of torch."""

import ast
import functools
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moe_backends import _torch
from tests.private_names import is_private

ROOT = Path(__file__).parents[1]


def private_words(tree):
    """(node, word) for each private attribute, keyword, string and method of a subclass."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=word) | ast.keyword(arg=word) | ast.Constant(value=str(word)):
                if word and any(map(is_private, word.split("."))):
                    yield node, word
            case ast.ClassDef(bases=[_, *_]):
                yield from ((n, n.name) for n in node.body if isinstance(n, ast.FunctionDef))


@functools.cache
def private_members():
    """Those of torch's objects that we hold, and any other that the one module uses."""
    layer = nn.Linear(1, 1)
    objects = layer, layer.weight, torch.optim.SGD(layer.parameters())
    classes = dist.ProcessGroup, DistributedDataParallel, DTensor, FSDPModule
    used = (word for _, word in private_words(ast.parse(inspect.getsource(_torch))))
    names = {name for owner in (*objects, *classes) for name in dir(owner)}
    return set(filter(is_private, names.union(set(used) - set(vars(torch)))))


def private_names_in(source):
    tree, imported, own = ast.parse(source), {}, set()
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                imported |= {a.asname or a.name: a.name for a in names}
            case ast.ImportFrom(module, names):
                imported |= {a.asname or a.name: f"{module}.{a.name}" for a in names}
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                own.add(name)
    words, paths = set(), list(imported.values())
    for node, word in private_words(tree):
        words.add(word)
        path = ast.unparse(node) if isinstance(node, ast.Attribute) else word
        first, dot, rest = path.partition(".")
        paths.append(imported.get(first, first) + dot + rest)
    in_torch = {path for path in paths if re.match(r"torch(?!\.ops\.)(\.\w+)*\._[^_]", path)}
    return in_torch | (words - own) & private_members()


@pytest.mark.parametrize(
    "source",
    [
        "import torch._inductor",
        "from torch.utils._pytree import tree_map",
        "from torch.optim.optimizer import _use_grad_for_differentiable",
        "import torch; torch._foreach_add(a, b)",
        "import torch.distributed as dist; dist.distributed_c10d._get_default_group()",
        "import_module('torch._inductor')",
        "module._buffers",
        "getattr(tensor, '_base')",
        "class A(Module):\n def _apply(self): ...",
    ],
)
def test_the_search_finds_each_way_to_use_a_private_name(source):
    assert private_names_in(source)


def test_no_other_file_uses_a_private_name_of_torch():
    folders = "moe_integrations", "backends", "recipes", "examples"
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    found = {str(f.relative_to(ROOT)): private_names_in(f.read_text("utf-8")) for f in files}
    assert found.pop("backends/moe_backends/_torch.py")
    assert {file: names for file, names in found.items() if names} == {}
