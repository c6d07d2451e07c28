"""From files to tokens and windows."""

import hashlib
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from moe_recipes.corpus import cache
from moe_recipes.corpus.tokenizer import PretrainedTokenizer, Tokenizer, restore_tokenizer
from moe_recipes.corpus.windows import IGNORED, Windows
from moe_recipes.text import MAX_FILE_BYTES
from tests.recipes.runs import SAMPLES, TEXT

DOCUMENTS = [TEXT, "Süß.", "Zwei\nZeilen für 5 €."]
LINES = "".join(json.dumps({"id": 1, "text": d}, ensure_ascii=False) + "\n" for d in DOCUMENTS)


@pytest.fixture
def tokens_of(tmp_path):
    def tokens_of(files, tokenizer=None, field="text", encoding=None):
        """The ids of a folder with these files, as bytes or as text for UTF-8."""
        for name, content in files.items():
            (path := tmp_path / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        tokenizer, kept = tokenizer or Tokenizer(), str(tmp_path / "cache")
        return cache.cached_tokens(tmp_path / "corpus", field, tokenizer, kept, encoding)

    return tokens_of


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(encoding, newline, tokens_of):
    files = {"a.TXT": TEXT, "b.JSONL": "\n" + LINES.replace("\n", "\n \n\n")}
    saved = {name: text.replace("\n", newline).encode(encoding) for name, text in files.items()}
    assert tokens_of(saved).tobytes().decode() == "\n".join([TEXT, *DOCUMENTS])


def test_a_table_in_windows_1252_is_text(tokens_of):
    table = "".join(f"| {n} °C | ±0.{n} | € | «» |\n" for n in range(99))
    assert tokens_of({"a.md": table.encode("cp1252")}).tobytes().decode() == table


POLISH = "Zażółć gęślą jaźń.\nBył późny wieczór.\n"
TURKISH = "Işığı söndür, kapıyı kapat.\n" * 40


def test_each_run_is_told_of_a_file_that_is_taken_for_windows_1252(tokens_of, tmp_path, capsys):
    files = {"a.txt": TURKISH.encode("cp1254"), "b.txt": TEXT.encode() + b"\xff"}
    for new in (files | {"c.txt": TEXT, "d.txt": TEXT.encode("utf-16"), "e.txt": "plain"}, {}):
        tokens_of(new)
        assert capsys.readouterr().err.splitlines() == [
            f"Reading '{tmp_path}/corpus/{name}' as Windows-1252. "
            "If that is wrong, give data.encoding."
            for name in files
        ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (POLISH, "cp1250"),
        (TURKISH, "cp1254"),
        ("\ufeffSüß", "utf-8"),
        (POLISH, "utf-16-le"),
    ],
)
def test_a_given_encoding_is_taken_in_silence(text, encoding, tokens_of, capsys):
    tokens = tokens_of({"a.txt": text.encode(encoding)}, encoding=encoding)
    assert tokens.tobytes().decode() == text.removeprefix("\ufeff")
    assert not capsys.readouterr().err


def test_an_encoding_that_does_not_fit_is_refused_even_after_a_run_that_guessed(tokens_of):
    tokens_of({"a.txt": TEXT.encode() + b"\xff"})
    with pytest.raises(ValueError, match="a.txt', line 81, has the byte 0xff.*data.encoding"):
        tokens_of({}, encoding="utf-8")
    with pytest.raises(ValueError, match="data.encoding is 'polish'"):
        tokens_of({}, encoding="polish")


def test_linked_folders_are_read_once_and_a_broken_link_is_named(tokens_of, tmp_path, capsys):
    tokens_of({"a.txt": "1", "c/d.txt": "3", "../elsewhere/b.txt": "2"})
    for name, target in {"b": "../elsewhere", "again": "c", "c/loop": "..", "e": "gone"}.items():
        (tmp_path / "corpus" / name).symlink_to(target)
    assert tokens_of({}).tobytes() == b"1\n2\n3"
    assert "corpus/e', which is a broken link" in capsys.readouterr().err


def test_what_systems_leave_in_a_folder_is_no_text(tokens_of):
    names = ["Thumbs.db", "sub/Desktop.ini", "__MACOSX/a", "~$a.docx", "a:Zone.Identifier"]
    assert tokens_of({"a": "1"} | dict.fromkeys(names, b"\0\0")).tobytes() == b"1"


def test_json_lines_are_known_without_their_suffix(tokens_of, capsys):
    first, rest = LINES.split("\n", 1)
    prose, other = '{"text": "A title"}\nThen prose.', '{"body": "a"}\n{"body": "b"}'
    files = {"xaa": first + "\n", "xab": rest.replace(", ", ",\r", 1), "y": prose, "z": other}
    assert tokens_of(files).tobytes().decode() == "\n".join([*DOCUMENTS, prose, other])
    (line,) = capsys.readouterr().err.splitlines()
    assert "z' as plain text. If it is JSON Lines, give data.field as one of ['body']" in line


def test_a_folder_is_read_in_order_without_hidden_or_empty_files(tokens_of):
    files = {"b/c.md": "3", "B.txt": "2", "a": "1", "a0": "", ".DS_Store": b"\0", ".git/x": "no"}
    assert tokens_of(files).tobytes() == b"1\n2\n3"


def test_json_lines_by_another_field_and_with_unicodes_own_line_separator(tokens_of):
    assert (
        tokens_of({"a.jsonl": '{"body": "a\u2028b"}'}, field="body").tobytes() == b"a\xe2\x80\xa8b"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes(range(256)) * 9, "is not text"),
        (POLISH.encode("cp1250"), "give data.encoding"),
        (np.arange(100, dtype="<u2").tobytes(), "is not text"),
        ('{"text": "a"}'.encode("utf-16-le"), "is not text.* with a byte-order mark"),
        (LINES + '\n{"text": "cut', "line 5, is not a line of JSON Lines: Unterminated"),
        (LINES + '{"body": "x"}', r"line 4, has no string under data.field, 'text'.*\['body'\]"),
        (
            LINES + '{"text": null}',
            "line 4, has null under data.field, 'text'; it must be a string",
        ),
        (LINES + '["text"]', "line 4, has no string"),
        (LINES + '{"text": "\\ud83d"}', "line 4, has half of a surrogate pair"),
    ],
)
def test_a_bad_file_is_named_with_its_place(content, message, tokens_of, tmp_path):
    with pytest.raises(ValueError, match=f"sub/b.jsonl'.*{message}"):
        tokens_of({"a.txt": TEXT, "sub/b.jsonl": content})
    assert [path for path in (tmp_path / "cache").iterdir() if path.suffix != ".lock"] == []


def test_a_huge_file_that_is_no_text_is_refused_at_its_start(tokens_of, tmp_path):
    (tmp_path / "corpus").mkdir()
    with open(tmp_path / "corpus/z.txt", "wb") as huge:
        huge.truncate(1000 * MAX_FILE_BYTES)
    with pytest.raises(ValueError, match="z.txt' is not text"):
        tokens_of({})


def test_pieces_give_the_tokens_of_whole_documents(tokens_of, tokenizer_folder):
    tokenizer = PretrainedTokenizer(str(tokenizer_folder))
    long, end = 30 * TEXT, tokenizer.own.eos_token_id
    expected = [*tokenizer.own.encode(long), end, *tokenizer.own.encode("Süß.")]
    tokens = tokens_of({"a.txt": long, "b.txt": "Süß."}, tokenizer)
    assert (tokens.dtype, tokens.tolist()) == (np.uint16, expected)
    assert restore_tokenizer(tokenizer.files).decode(expected) == f"{long}<end>Süß."


def test_a_corpus_is_tokenised_again_only_if_it_or_the_tokenizer_changed(
    tokens_of, tokenizer_folder
):
    first = tokens_of({"a.txt": TEXT})
    inode = Path(first.filename).stat().st_ino
    assert Path(tokens_of({}).filename).stat().st_ino == inode
    assert len(tokens_of({}, PretrainedTokenizer(str(tokenizer_folder)))) < len(first)
    assert tokens_of({"a.txt": "new"}).tobytes() == b"new"


def test_the_first_cache_format(tokens_of):
    class Wide(Tokenizer):
        def __init__(self):
            super().__init__()
            self.size, self.separator = 300, [299]

    written = Path(tokens_of({"a.txt": "ab", "b.txt": "c"}, Wide()).filename)
    assert written.suffixes == [".v1", ".uint16"]
    assert written.read_bytes() == (SAMPLES / "corpus.v1.uint16").read_bytes()


@pytest.mark.parametrize(("name", "kept"), [("a.txt", True), ("a.jsonl", True), ("xaa", False)])
def test_a_cache_of_the_first_release_is_kept_unless_it_misread_a_file(name, kept, tmp_path):
    (file := tmp_path / name).write_text(TEXT if name == "a.txt" else LINES, "utf-8")
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns)]
    digest = hashlib.sha256(ascii((stamps, "text", Tokenizer().files)).encode()).hexdigest()[:32]
    (tmp_path / f"{digest}.v1.uint8").write_bytes(b"cached")
    tokens = cache.cached_tokens(file, "text", Tokenizer(), str(tmp_path))
    assert bytes(tokens) == (b"cached" if kept else "\n".join(DOCUMENTS).encode())


def test_memory_does_not_grow_with_the_number_of_files(tokens_of):
    text, peaks = (400 * TEXT).encode(), []
    for count in (1, 2, 8):  # The first warms up.
        tracemalloc.start()
        tokens = tokens_of({f"{number}.txt": text for number in range(count)})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(tokens) == 8 * len(text) + 7
    assert peaks[2] - peaks[1] < len(text)


@pytest.mark.parametrize("length", [2, 5, 8, 9, 10])
def test_validation_predicts_each_token_once(length):
    windows = Windows(np.arange(length), context=4, stride=4)
    pairs = [pair for window in windows for pair in zip(*window, strict=True)]
    assert [pair for pair in pairs if pair[1] != IGNORED] == [(n, n + 1) for n in range(length - 1)]
    assert all(targets[0] != IGNORED for _, targets in windows)


def test_training_has_every_whole_window():
    windows = Windows(np.arange(6), context=4, stride=1)
    assert [targets.tolist() for _, targets in windows] == [[1, 2, 3, 4], [2, 3, 4, 5]]
