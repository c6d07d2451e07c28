"""Cuts sentences into pieces, in the files that `fairseq-preprocess` reads."""

import io
from pathlib import Path

import sentencepiece

from moe_recipes.translation.corpus import Pairs

MOST_PIECES = 250  # In a sentence; the rest is cut off.


def learn_pieces(pairs: Pairs, vocabulary: int) -> bytes:
    """One SentencePiece model for both languages."""
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(sentence for pair in pairs for sentence in pair),
            model_writer=(model := io.BytesIO()),
            model_type="bpe",
            vocab_size=vocabulary,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    except RuntimeError as error:
        reason = str(error).rpartition("] ")[2].partition(". Increase")[0]
        raise ValueError(f"data.vocabulary is {vocabulary}, which fails: {reason}") from error
    return model.getvalue()


def write_pieces(splits: dict[str, Pairs], model: bytes, folder: Path) -> None:
    """SPLIT.src and SPLIT.tgt"""
    cutter = sentencepiece.SentencePieceProcessor(model_proto=model)
    folder.mkdir(exist_ok=True)
    for split, pairs in splits.items():
        for side, column in zip(("src", "tgt"), zip(*pairs, strict=True), strict=True):
            lines = (" ".join(cut[:MOST_PIECES]) for cut in cutter.encode_as_pieces(list(column)))
            (folder / f"{split}.{side}").write_text("\n".join(lines) + "\n", "utf-8")
