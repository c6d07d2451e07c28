"""The public surface is frozen in `surface.txt`. `python -m tests.test_surface` adds to that."""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from moe_integrations.exchange.options import LayoutOptions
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
    for option in dataclasses.fields(LayoutOptions):
        if "help" in option.metadata:
            yield f"fairseq-train --moe-{option.name.replace('_', '-')}"


def surface():
    commands = command_options(cli.build_parser())
    return [*python_names(), *tutel_names(), *commands, *recipe_options(), *fairseq_flags()]


def extends(line, listed):
    """Whether `line` is the `listed` one, perhaps with more options or keyword arguments."""
    words, listed_words = (iter(re.split(r"[ (),]+", text)) for text in (line, listed))
    start = re.match(r"[^*:]*?(?=[*:]|\)?$)", listed)[0]
    return line == listed or (
        re.search(r"[(:]", listed)
        and line.startswith(start)
        and all(w in words for w in listed_words)
    )


def test_the_public_surface_is_listed_and_all_that_was_ever_listed_holds():
    pytest.importorskip("transformers")
    now, listed = surface(), SURFACE.read_text("utf-8").splitlines()
    assert [line for line in now if line not in listed] == []
    assert [old for old in listed if not any(extends(line, old) for line in now)] == []


@pytest.mark.parametrize(
    ("line", "holds"),
    [
        ("f(a, b=1, *, c=2, e=0, d=3)", True),
        ("f(a, e=0, b=1, *, c=2, d=3)", False),
        ("f(a, b=1, *, c=5, d=3)", False),
        ("f(a, b=1, *, d=3)", False),
        ("g(a, b=1, *, c=2, d=3)", False),
    ],
)
def test_a_signature_may_only_gain_keywords(line, holds):
    assert bool(extends(line, "f(a, b=1, *, c=2, d=3)")) == holds


if __name__ == "__main__":
    listed = SURFACE.read_text("utf-8").splitlines()
    SURFACE.write_text("\n".join(dict.fromkeys([*listed, *surface()])) + "\n", "utf-8")
