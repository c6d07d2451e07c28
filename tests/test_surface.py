"""The public surface is frozen in `surface.txt`. `python -m tests.test_surface` rewrites that."""

import argparse
import importlib
import inspect
import re
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from moe_recipes import cli, train

ROOT = Path(__file__).parents[1]
SURFACE = Path(__file__).with_name("surface.txt")


def arguments(function):
    """Names, order and defaults."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(inspect.Signature([p for p in bare if p.name != "self"]))
    return re.sub(r"<(?:function |class '[\w.]+\.)(\w+).*?>", r"\1", text)


def python_names():
    """What the API reference shows: each `__all__`, and the methods that have a docstring."""
    for module in re.findall(r"^::: (.+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M):
        namespace = importlib.import_module(module)
        for name in namespace.__all__:
            value = getattr(namespace, name)
            is_class = inspect.isclass(value)
            own = value.__init__ if is_class and not issubclass(value, tuple) else value
            has_arguments = inspect.isfunction(own) or hasattr(own, "_fields")
            yield f"{module}.{name}{arguments(own) if has_arguments else ''}"
            for method, function in vars(value).items() if is_class else ():
                # torch wraps an optimizer's inherited `step` into its class, on the first instance.
                is_own = inspect.isfunction(function) and function.__qualname__.startswith(name)
                if is_own and function.__doc__ and method[0] != "_":
                    yield f"{module}.{name}.{method}{arguments(function)}"


def tutel_names():
    for module in ("", ".moe", ".net", ".system"):
        namespace = importlib.import_module(f"moe_integrations.tutel{module}")
        yield from (f"{namespace.__name__}.{name}" for name in namespace.__all__)


def command_options(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from command_options(command)
        elif action.dest != "help":
            yield f"{parser.prog} {' '.join(action.option_strings) or action.dest.upper()}"


def recipe_options():
    for recipe, schema in train.RECIPES.items():
        for name, value in OmegaConf.to_container(OmegaConf.structured(schema)).items():
            keys = f": {' '.join(value)}" if value and isinstance(value, dict) else ""
            yield f"moe-train recipe={recipe} {name}{keys}"
    for group in sorted({file.parent for file in ROOT.glob("configs/*/*.yaml")}):
        yield from (f"configs {group.name}={file.stem}" for file in sorted(group.glob("*.yaml")))


def fairseq_flags():
    """From the source, since importing fairseq would change Hydra's globals."""
    for file in ("config.py", "optimizers.py"):
        source = (ROOT / "moe_integrations/fairseq" / file).read_text("utf-8")
        for name in dict.fromkeys(
            re.findall(r"^    ([a-z]\w+): .+ = (?:option|_choice)\(", source, re.M)
        ):
            yield f"fairseq-train --{name.replace('_', '-')}"


def surface():
    commands = command_options(cli.build_parser())
    return [*python_names(), *tutel_names(), *commands, *recipe_options(), *fairseq_flags()]


def test_the_public_surface_is_the_listed_one():
    pytest.importorskip("transformers")
    assert surface() == SURFACE.read_text("utf-8").splitlines()


if __name__ == "__main__":
    SURFACE.write_text("\n".join(surface()) + "\n", "utf-8")
