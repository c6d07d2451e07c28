"""Reads the source, and writes a folder that loads without this package."""

import tempfile
from pathlib import Path

import transformers

from moe_recipes.corpus.tokenizer import PretrainedTokenizer, restore_tokenizer
from moe_recipes.export import lm, upcycled
from moe_recipes.export.byte_tokenizer import byte_tokenizer
from moe_recipes.files import writing
from moe_recipes.training.checkpoint import KEY, last_checkpoint, locate, read


def export(source: Path, output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ValueError(f"{str(output)!r} exists, and is not an empty folder; choose another")
    transformers.logging.disable_progress_bar()
    folder = source / "model" if (source / "model" / "config.json").is_file() else source
    if any((one / "adapter_config.json").is_file() for one in (source, source / "model")):
        raise ValueError(f"{str(source)!r} holds a LoRA adapter, which stock transformers loads")
    if (folder / "config.json").is_file() and not last_checkpoint(folder).exists():
        model = upcycled.as_stock(folder)
        has_tokenizer = (folder / "tokenizer_config.json").is_file()
        tokenizer = PretrainedTokenizer(str(folder)).own if has_tokenizer else None
    else:
        contents = read(locate(source), weights=True)
        if (recipe := contents[KEY]["recipe"]) != "lm":
            raise ValueError(
                f"{str(source)!r} is of the {recipe} recipe; export takes an lm run, or the folder "
                "of an upcycled model"
            )
        own = restore_tokenizer(contents[KEY]["tokenizer"])
        tokenizer = own.own if isinstance(own, PretrainedTokenizer) else byte_tokenizer()
        model = lm.as_stock(contents, own.size, tokenizer)

    (output := output.resolve()).parent.mkdir(parents=True, exist_ok=True)
    with writing(output), tempfile.TemporaryDirectory(dir=output.parent, prefix=".") as scratch:
        model.save_pretrained(draft := Path(scratch, "model"))
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        draft.replace(output)
    print(f"Wrote a {type(model).__name__} to {output}.")
