"""The arguments of `moe bench`."""

import os
import sys
from importlib.util import find_spec
from os.path import expanduser
from pathlib import Path
from typing import Any

from moe_recipes.arguments import QUANTIZED_FORMATS, positive
from moe_recipes.bench.shapes import NAMED_SHAPES, SHAPES, random_shapes, shape_name

_PEERS = {  # The package that each needs.
    "torch": "torch",
    "transformers": "transformers",
    "compiled": "transformers",
    "deepspeed": "deepspeed",
    "tutel": "tutel",
    "zentorch": "zentorch",
    "liger": "liger_kernel",
    "vllm-moe": "vllm",
    "vllm-experts": "vllm",
}
_DTYPES = ["float32", "bfloat16"]
_FOR_THE_LAYER = ("ranks", "modes", "routings", "peers", "output", "quantize")


def _run(
    link: int | None,
    subject: str | None,
    lm: Path | None,
    model: str | None,
    rebalance: list[str] | None,
    lora: list[str] | None,
    shapes: list[str],
    random: int,
    dtypes: list[str],
    threads: list[int],
    **options: Any,
) -> None:
    shapes = shapes + random_shapes(random)
    given = {name: value for name in _FOR_THE_LAYER if (value := options.pop(name)) is not None}
    if (text := options.pop("text")) and not (model and "quantize" in given):
        raise ValueError("--text is for --model with --quantize")
    if rebalance is not None:
        if unused := [*given, *["shapes or --random"] * bool(shapes), *["link"] * bool(link)]:
            raise ValueError(f"--{unused[0]} does not go with --rebalance")
        _plan_for_model(*rebalance)
        return
    if lora is not None:
        others = {
            "shapes or --random": shapes,
            "link": link,
            "backend": options["backend"] != "auto",
        }
        if unused := [*given, *filter(others.get, others)]:
            raise ValueError(f"--{unused[0]} does not go with --lora")
        _time_lora(lora, dtypes, threads, options["rounds"])
        return
    if model is not None:
        formats, backend = given.pop("quantize", None), options["backend"]
        output = None if formats else given.pop("output", None)
        others = {"shapes or --random": shapes, "link": link, "backend": backend != "auto"}
        if unused := [*given, *filter(others.get, others)]:
            raise ValueError(f"--{unused[0]} does not go with --model")
        _pin(threads)
        if formats:
            _compare_formats(model, formats, dtypes, threads, options["rounds"], text)
        else:
            _time_model(model, dtypes, threads, options["rounds"], output)
        return
    if subject is None and link is None and lm is None:
        if given.get("ranks", 1) == 1:
            _pin(threads)
        from moe_recipes.bench.compare import Comparison

        _name_missing(given.get("peers", ()))
        Comparison(shapes or list(SHAPES), dtypes, threads=threads, **options, **given).run()
        return
    if given or len(threads) > 1:
        raise ValueError(f"--{next(iter(given), 'threads, with several counts,')} is for the layer")
    from moe_recipes.bench import all_reduce, bookkeeping, exchange, recipe_step, sharding
    from moe_recipes.corpus.tokenizer import require_transformers

    options["threads"] = threads[0]
    if lm is not None:
        if link is not None or threads != [1]:
            raise ValueError("--lm runs as moe-train does; leave out --link and --threads")
        require_transformers()
        from moe_recipes.bench.lm import compare

        compare(lm, 100 * options["rounds"], options["backend"])
    elif subject == "strategy":
        if link is not None:
            raise ValueError("--strategy runs on loopback; leave out --link")
        bookkeeping.measure(20 * options["rounds"], options["backend"])
    elif subject is not None:
        {"all-reduce": all_reduce, "recipe": recipe_step, "sharding": sharding}[subject].compare(
            link, **options
        )
    elif link is not None:
        exchange.compare(link, shapes or ["fine"], dtypes, **options)


def _pin(threads: list[int]) -> None:
    if max(threads) > 1:
        os.environ.setdefault("OMP_PROC_BIND", "true")  # Before torch starts its threads.


def _time_model(*arguments: Any) -> None:
    from moe_recipes.corpus.tokenizer import require_transformers

    require_transformers()
    from moe_recipes.bench import model

    model.run(*arguments)


def _time_lora(given: list[str], dtypes: list[str], threads: list[int], rounds: int) -> None:
    if len(given) not in (0, 2):
        raise ValueError("--lora takes a model and a file of chats, or nothing for one layer")
    if not find_spec(extra := "trl" if given else "transformers") or not find_spec("peft"):
        raise ValueError(f"--lora needs this package's `{extra}` extra")
    if given:
        if threads != [1] or dtypes != _DTYPES:
            raise ValueError(
                "--lora MODEL runs as moe-train does; leave out --dtypes and --threads"
            )
        from moe_recipes.bench import finetune

        finetune.compare(given[0], given[1], rounds)
        return
    _pin(threads)
    from moe_recipes.bench import lora

    lora.compare(dtypes, threads, rounds)


def _compare_formats(*arguments: Any) -> None:
    from moe_recipes.corpus.tokenizer import require_transformers

    require_transformers()
    from moe_recipes.bench import formats

    formats.compare(*arguments)


def _plan_for_model(name: str, text: str) -> None:
    from moe_recipes.corpus.tokenizer import require_transformers

    require_transformers()
    from moe_recipes.bench import sharding

    sharding.plan_for_model(name, Path(text))


def _name_missing(peers: list[str]) -> None:
    for peer in peers:
        if not find_spec(package := _PEERS[peer]):
            print(f"Leaving out {peer}: the package {package} is not installed.", file=sys.stderr)


def add_bench(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time the layer beside the peers that are installed")
    add = parser.add_argument
    names = f"{', '.join(NAMED_SHAPES)}, or tokens,D,H,experts,k[,activation]"
    add("--shapes", nargs="+", type=shape_name, default=[], help=names)
    add("--random", type=positive, default=0, metavar="N", help="N seeded shapes that fit no tile")
    add("--dtypes", nargs="+", choices=_DTYPES, default=_DTYPES)
    add("--modes", nargs="+", choices=["training", "inference"], help="by default, training")
    add("--routings", nargs="+", choices=["even", "skewed"], help="skewed sends half to one expert")
    add("--threads", nargs="+", type=positive, default=[1])
    add("--ranks", type=positive, help="CPU ranks that share the experts, with tokens each")
    add("--peers", nargs="*", choices=_PEERS, help="by default, all that are installed")
    add("--rounds", type=positive, default=5, help="the fastest one counts")
    add("--backend", default="auto")
    add("--quantize", nargs="+", choices=QUANTIZED_FORMATS, help="the format of our experts")
    add("--text", type=Path, help="with --model and --quantize, also give the perplexity on this")
    add("--output", type=Path, metavar="DIR", help="also write bench.json and bench.svg there")
    instead = parser.add_mutually_exclusive_group()
    subjects = {
        "strategy": "MoEStrategy's own work in the lm recipe",
        "all-reduce": "the compressed all-reduces beside gloo's in fp32",
        "recipe": "a step of the lm recipe with each kind of compression",
        "sharding": "the lm recipe sharded and replicated, and a skewed layer rebalanced",
    }
    for name, what in subjects.items():
        instead.add_argument(
            f"--{name}",
            dest="subject",
            action="store_const",
            const=name,
            help=f"instead, time {what}",
        )
    instead.add_argument(
        "--lm",
        type=Path,
        metavar="TEXT",
        help="instead, train lm, a dense model and transformers' block, for 100 steps a round",
    )
    instead.add_argument(
        "--model",
        type=expanduser,
        metavar="NAME",
        help="instead, time a transformers model, from the Hub or a folder, beside stock's experts",
    )
    instead.add_argument(
        "--rebalance",
        nargs=2,
        type=expanduser,
        metavar=("MODEL", "TEXT"),
        help="instead, show how even 8 ranks' loads become, for a transformers model on a text",
    )
    instead.add_argument(
        "--lora",
        nargs="*",
        type=expanduser,
        metavar="MODEL CHATS",
        help="instead, time LoRA on a layer beside PEFT's, or tune a model on chats beside TRL",
    )
    parser.add_argument(
        "--link",
        type=positive,
        metavar="MBIT",
        help="use two network namespaces on a link of this speed; alone, it times the exchange",
    )
    parser.set_defaults(run=_run)
