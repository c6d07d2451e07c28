"""Text to token ids and back: bytes, or a Hugging Face tokenizer."""

import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from moe_recipes.errors import first_sentence


class Tokenizer:
    """Bytes of UTF-8. `separator` stands between documents, and `files` restore the tokenizer."""

    def __init__(self) -> None:
        self.size, self.separator = 256, list(b"\n")
        self.files: dict[str, bytes] = {}

    def encode(self, texts: list[str]) -> Sequence[Any]:
        """Each text's ids, as a list or an array."""
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def label(self, token: int) -> str:
        """One token's text, or its code if it is only a part of a character."""
        return bytes([token]).decode(errors="backslashreplace")


class PretrainedTokenizer(Tokenizer):
    """Any that `AutoTokenizer` loads, by name or from a folder, without running its code."""

    def __init__(self, name: str) -> None:
        require_transformers()
        from transformers import AutoTokenizer

        try:
            self.own: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            reason = first_sentence(error)
            raise ValueError(f"cannot load a tokenizer from {name!r}: {reason}") from error
        self.size = max(self.own.get_vocab().values()) + 1
        ends = [end for end in (self.own.eos_token_id, self.own.sep_token_id) if end is not None]
        self.separator = ends[:1] or self.encode(["\n"])[0]
        with tempfile.TemporaryDirectory() as folder:
            self.own.save_pretrained(folder)
            files = sorted(filter(Path.is_file, Path(folder).iterdir()))
            self.files = {file.name: file.read_bytes() for file in files}

    def encode(self, texts: list[str]) -> Sequence[Any]:
        off = dict.fromkeys(("add_special_tokens", "return_attention_mask", "verbose"), False)
        return self.own(texts, **off)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        return self.own.decode(list(ids), clean_up_tokenization_spaces=False)

    def label(self, token: int) -> str:
        text = self.decode([token])
        return text if text and "\ufffd" not in text else self.own.convert_ids_to_tokens(token)


def restore_tokenizer(files: dict[str, bytes]) -> Tokenizer:
    if not files:
        return Tokenizer()
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(content)
        return PretrainedTokenizer(folder)


def require_transformers() -> None:
    if not find_spec("transformers"):
        raise ValueError("this needs transformers; install this package's `transformers` extra")
