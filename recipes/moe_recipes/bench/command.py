"""The arguments of `moe bench`."""

from typing import Any

from moe_recipes.arguments import positive
from moe_recipes.bench.shapes import SHAPES


def add_bench(commands: Any) -> None:
    def run(link: int | None, strategy: bool, shapes: list[str] | None, **options: Any) -> None:
        from moe_recipes.bench import bookkeeping, exchange, layer

        if strategy:
            bookkeeping.measure(20 * options["rounds"], options["backend"])
        elif link is None:
            layer.compare(shapes or list(SHAPES), **options)
        else:
            exchange.compare(link, shapes or ["fine"], **options)

    parser = commands.add_parser("bench", help="time the layer beside transformers' MoE block")
    dtypes = ["float32", "bfloat16"]
    parser.add_argument("--shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--rounds", type=positive, default=5, help="the fastest one counts")
    parser.add_argument("--backend", default="auto")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--strategy",
        action="store_true",
        help="instead, time MoEStrategy's own work in the lm recipe",
    )
    instead.add_argument(
        "--link",
        type=positive,
        metavar="MBIT",
        help="instead, time the exchange between two network namespaces on a link of this speed",
    )
    parser.set_defaults(run=run)
