"""The arguments of `moe bench`."""

from typing import Any

from moe_recipes.arguments import positive
from moe_recipes.bench.shapes import SHAPES


def add_bench(commands: Any) -> None:
    def run(
        link: int | None,
        subject: str | None,
        shapes: list[str] | None,
        dtypes: list[str],
        **options: Any,
    ) -> None:
        from moe_recipes.bench import all_reduce, bookkeeping, exchange, layer, recipe_step

        if subject == "strategy":
            if link is not None:
                raise ValueError("--strategy runs on loopback; leave out --link")
            bookkeeping.measure(20 * options["rounds"], options["backend"])
        elif subject is not None:
            {"all-reduce": all_reduce, "recipe": recipe_step}[subject].compare(link, **options)
        elif link is None:
            layer.compare(shapes or list(SHAPES), dtypes=dtypes, **options)
        else:
            exchange.compare(link, shapes or ["fine"], dtypes, **options)

    parser = commands.add_parser("bench", help="time the layer beside transformers' MoE block")
    dtypes = ["float32", "bfloat16"]
    parser.add_argument("--shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--rounds", type=positive, default=5, help="the fastest one counts")
    parser.add_argument("--backend", default="auto")
    instead = parser.add_mutually_exclusive_group()
    subjects = {
        "strategy": "MoEStrategy's own work in the lm recipe",
        "all-reduce": "the compressed all-reduces beside gloo's in fp32",
        "recipe": "a step of the lm recipe with each kind of compression",
    }
    for name, what in subjects.items():
        instead.add_argument(
            f"--{name}",
            dest="subject",
            action="store_const",
            const=name,
            help=f"instead, time {what}",
        )
    parser.add_argument(
        "--link",
        type=positive,
        metavar="MBIT",
        help="use two network namespaces on a link of this speed; alone, it times the exchange",
    )
    parser.set_defaults(run=run)
