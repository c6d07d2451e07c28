"""Cuts sentences into pieces, in the files that `fairseq-preprocess` reads."""

import io
from pathlib import Path

import sentencepiece

from moe_recipes.translation.corpus import Pairs

MOST_PIECES = 250  # In a sentence; the rest is cut off.


def write_pieces(splits: dict[str, Pairs], vocabulary: int, folder: Path) -> None:
    """Learns sentencepiece.model from the training pairs, and writes pieces/SPLIT.{src,tgt}."""
    sentences = (sentence for pair in splits["train"] for sentence in pair)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences,
            model_writer=(model := io.BytesIO()),
            model_type="bpe",
            vocab_size=vocabulary,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    except RuntimeError as error:
        reason = str(error).rpartition("] ")[2].partition(". Increase")[0]
        raise ValueError(f"data.vocabulary is {vocabulary}, which fails: {reason}") from error
    (folder / "sentencepiece.model").write_bytes(model.getvalue())
    cutter = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    (folder / "pieces").mkdir(exist_ok=True)
    for split, pairs in splits.items():
        for side, column in zip(("src", "tgt"), zip(*pairs, strict=True), strict=True):
            lines = (
                " ".join(cut[:MOST_PIECES]) + "\n" for cut in cutter.encode_as_pieces(list(column))
            )
            (folder / "pieces" / f"{split}.{side}").write_text("".join(lines), "utf-8")
