"""Reads conversations: records with `messages`, or with a `prompt` and a `completion`."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from moe_recipes.corpus import records
from moe_recipes.corpus.config import TextConfig
from moe_recipes.corpus.sources import sources_of
from moe_recipes.text import Note, read_blocks, tell

ROLES = ("system", "developer", "user", "assistant", "tool")

Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # The messages to learn.
    tools: Any
    place: str  # Its file and line, to begin an error with.


def holds_conversations(data: TextConfig) -> bool:
    """By the first record. One that has a string under `data.field` is text."""
    sources = [] if data.path is None else sources_of(data.path)
    try:
        _, first = next(_records_in(sources[:1], data.encoding, lambda _: None), ("", None))
    except ValueError:  # It is read as text, which says what is wrong with it.
        return False
    if not isinstance(first, dict) or isinstance(first.get(data.field), str):
        return False
    return "messages" in first or {"prompt", "completion"} <= first.keys()


def conversations_in(path: Any, encoding: str | None) -> Iterator[Conversation]:
    for place, record in _records_in(sources_of(path), encoding, tell):
        yield _conversation(record, place)


def _records_in(sources: list[Any], encoding: str | None, note: Note) -> records.Records:
    for source in sources:
        if records.is_columnar(source):
            yield from records.columnar_records(source)
            continue
        blocks = read_blocks(source, encoding, note)
        blocks = itertools.chain([start := next(blocks, "")], blocks)
        if delimiter := records.delimiter_for(source, start, "completion"):
            yield from records.csv_records(source, blocks, delimiter)
        else:
            yield from records.json_records(source, blocks, may_be_array=True)


def _conversation(record: Any, place: str) -> Conversation:
    keys = list(record) if isinstance(record, dict) else []
    if "messages" in keys:
        prompt, rest = [], _messages(record["messages"], "messages", place)
    elif "prompt" in keys and "completion" in keys:
        prompt = _messages(_said_by("user", record["prompt"]), "prompt", place)
        rest = _messages(_said_by("assistant", record["completion"]), "completion", place)
    else:
        found = f"the keys {keys[:10]}" if keys else "no keys"
        raise ValueError(f"{place} has {found}; it needs messages, or prompt and completion")
    messages = prompt + rest
    # A greeting that opens a conversation answers nothing.
    answers = [i for i in range(max(len(prompt), 1), len(messages)) if _is_answer(messages[i])]
    if not answers:
        raise ValueError(
            f"{place} has no answer; it needs a message of the assistant that follows another "
            "and is not empty"
        )
    if re.search("[\ud800-\udfff]", json.dumps(record, ensure_ascii=False, default=repr)):
        raise ValueError(f"{place} has half of a surrogate pair, which is not a character")
    return Conversation(messages, answers, record.get("tools"), place)


def _said_by(role: str, value: Any) -> Any:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _messages(value: Any, key: str, place: str) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise ValueError(
            f"{place} has {json.dumps(value)[:40]} under {key!r}; it must be a list of messages, "
            "each with a role and a content"
        )
    for message in value:
        if (role := message.get("role")) not in ROLES:
            raise ValueError(f"{place} has the role {role!r}; it must be one of {list(ROLES)}")
        content = message.get("content")
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            found = json.dumps(content)[:40]
            raise ValueError(f"{place} has the content {found}; it must be a string")
    # Tables that are exported as JSON fill in null, and templates only ask whether a key is there.
    return [{key: part for key, part in message.items() if part is not None} for message in value]


def _is_answer(message: Message) -> bool:
    says_something = message.get("content", "").strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(says_something)
