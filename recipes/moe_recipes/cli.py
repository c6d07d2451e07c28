"""`moe COMMAND`. Each command imports what it needs when it runs, so `--help` is quick."""

import argparse
from collections.abc import Sequence
from os.path import expanduser
from pathlib import Path
from typing import Any, NoReturn

from moe_recipes.arguments import QUANTIZED_FORMATS, positive, with_home
from moe_recipes.bench.command import add_bench
from moe_recipes.doctor import add_doctor
from moe_recipes.errors import one_line_errors
from moe_recipes.reporting import add_report
from moe_recipes.setup.command import add_setup


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _add_generate(commands: Any) -> None:
    def run(**options: Any) -> None:
        from moe_recipes.generate import generate

        print(generate(**options))

    parser = commands.add_parser("generate", help="sample text from a checkpoint of moe-train")
    parser.add_argument("checkpoint", type=Path, help="a .ckpt file, or a run's or model's folder")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--prompt", default="", help="text to go on from")
    start.add_argument("--chat", help="a user's message, to be answered in the chat template")
    parser.add_argument("--length", type=int, default=300, help="tokens to add")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--top-p", type=float, default=1.0, help="the probability that is kept")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quantize", choices=QUANTIZED_FORMATS, help="the experts' format")
    parser.set_defaults(run=run)


def _add_eval(commands: Any) -> None:
    def run(**options: Any) -> None:
        from moe_recipes.evaluate import evaluate

        evaluate(**options)

    parser = commands.add_parser("eval", help="give the validation loss of a run of moe-train")
    parser.add_argument("source", metavar="RUN", type=Path, help="a run's folder, or a checkpoint")
    parser.add_argument("--text", type=Path, help="other text, in place of the run's own split")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print only an object")
    parser.set_defaults(run=run)


def _add_export(commands: Any) -> None:
    def run(**options: Any) -> None:
        from moe_recipes.corpus.tokenizer import require_transformers

        require_transformers()
        from moe_recipes.export.command import export

        export(**options)

    parser = commands.add_parser("export", help="write a model that stock transformers loads")
    parser.add_argument("source", type=Path, help="an lm run, or an upcycled model's folder")
    parser.add_argument("output", type=Path, help="a new folder")
    parser.set_defaults(run=run)


def _add_checkpoint(commands: Any) -> None:
    def run(action: str, **options: Any) -> None:
        from moe_recipes import checkpoints

        getattr(checkpoints, action.replace("-", "_"))(**options)

    parser = commands.add_parser("checkpoint", help="inspect, merge and convert checkpoints")
    parser.set_defaults(run=run)
    actions = parser.add_subparsers(required=True, dest="action")
    inspect = actions.add_parser("inspect", help="list what a checkpoint holds")
    merge = actions.add_parser("merge", help="write its weights to one safetensors file")
    to_tutel = actions.add_parser("to-tutel", help="write its weights to Tutel's per-rank files")
    from_tutel = actions.add_parser("from-tutel", help="make one from Tutel's per-rank files")
    from_fairseq = actions.add_parser("from-fairseq", help="join the files of fairseq's moe branch")
    from_fairseq.add_argument("checkpoint", type=Path, help="NAME-shared.pt")
    for action in (inspect, merge, to_tutel):
        action.add_argument(
            "checkpoint", type=expanduser, help="what save_checkpoint wrote, a .ckpt, or a run"
        )
    to_tutel.add_argument("outputs", type=expanduser, help="a path with {rank} and perhaps {size}")
    from_tutel.add_argument("inputs", type=expanduser, help="a path with {rank} and perhaps {size}")
    for action in (merge, from_tutel, from_fairseq):
        action.add_argument("output", type=Path)
    for action in (to_tutel, from_tutel):
        action.add_argument("--ranks", type=positive, required=True, help="Tutel's world size")
        action.add_argument("--namespace", default="", help="the state dict's place, as in a/b")
    from_tutel.add_argument("--num-experts", type=int, default=0, help="if the files do not tell")
    from_tutel.add_argument("--keep-names", action="store_true", help="for the Tutel adapter")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="moe", description="Tools of moe-integrations. Training is `moe-train`.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for_runs = _add_generate, _add_eval, _add_export, add_report
    for add in (*for_runs, add_bench, add_doctor, _add_checkpoint, add_setup):
        add(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    given = vars(build_parser().parse_args(arguments))
    options = {name: with_home(value) for name, value in given.items()}
    with one_line_errors("moe"):
        options.pop("run")(**options)
