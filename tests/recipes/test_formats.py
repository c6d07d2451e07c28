"""The same documents give the same tokens, however they are stored."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import tracemalloc

import pytest

from moe_recipes import text as text_files
from moe_recipes.corpus.cache import cached_tokens
from moe_recipes.corpus.documents import pieces_of
from moe_recipes.corpus.tokenizer import Tokenizer
from moe_recipes.corpus.windows import load_windows
from moe_recipes.train import compose_recipe
from tests.recipes.runs import CHATS, TEXT, TINY, moe_train

DOCUMENTS = [TEXT, "NA", "007", 'Süß; "zwei",\nZeilen für 5 €.']
ROWS = [{"id": number, "text": document} for number, document in enumerate(DOCUMENTS)]
JOINED = "\n".join(DOCUMENTS)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows, encoding="utf-8", **dialect):
    writer = csv.DictWriter(file := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode(encoding)


def parquet(rows):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(rows).to_parquet(file := io.BytesIO())
    return file.getvalue()


FILES = {
    "a.txt": lambda _: JOINED.encode(),
    "a.txt.gz": lambda _: gzip.compress(JOINED.encode("utf-16")),
    "a.jsonl": lines,
    "a.jsonl.gz": lambda rows: gzip.compress(lines(rows)),
    "a.JSON.BZ2": lambda rows: bz2.compress(lines(rows)),
    "a.jsonl.xz": lambda rows: lzma.compress(lines(rows)),
    "a.jsonl.zst": lambda rows: pytest.importorskip(text_files._ZSTD).compress(lines(rows)),
    "array.json": lambda rows: json.dumps(rows, indent=2).encode("utf-8-sig"),
    "a.csv": lambda rows: table(rows, "utf-8-sig"),
    "excel.csv": lambda rows: table(rows, "cp1252", delimiter=";"),
    "a.tsv": lambda rows: table(rows, "utf-16", delimiter="\t"),
    "a [1].parquet": parquet,
}


@pytest.fixture
def read(tmp_path):
    return lambda path: bytes(cached_tokens(path, "text", Tokenizer(), str(tmp_path / ".cache")))


@pytest.mark.parametrize("block", [256, 2**22])
@pytest.mark.parametrize("name", FILES)
def test_each_format(name, block, read, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", block)
    (tmp_path / name).write_bytes(FILES[name](ROWS))
    assert read(tmp_path / name).decode() == JOINED


@pytest.mark.slow
def test_they_train_to_the_same_loss(tmp_path):
    losses = set()
    for name in ("a.txt", "a.jsonl", "a.jsonl.gz", "a [1].parquet"):
        (tmp_path / name).write_bytes(FILES[name](ROWS))
        options = f"data.path='{tmp_path / name}'", "trainer.max_steps=2", "logger=none"
        losses.add(moe_train(tmp_path / f"{name}-run", *TINY, *options)["val_loss"])
    assert len(losses) == 1


def test_patterns_and_several_paths(read, tmp_path):
    for name in ("b/2.txt", "b/1.txt", "b/deep/3.txt", "b/4.md", "a*.txt", "ab.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    config = compose_recipe([f"data.path=['{tmp_path}/b/**/*.txt','{tmp_path}/a*.txt']"])
    assert read(config.data.path).split() == [b"b/1.txt", b"b/2.txt", b"b/deep/3.txt", b"a*.txt"]
    with pytest.raises(ValueError, match="no such file as .*pdf"):
        read([tmp_path / "b", tmp_path / "*.pdf"])


def test_a_data_set_with_its_split(read, tmp_path):
    """`load_dataset` takes a folder as it takes a name on the Hub."""
    (folder := tmp_path / "set").mkdir()
    (folder / "train.parquet").write_bytes(parquet(ROWS))
    (folder / "test.parquet").write_bytes(parquet(ROWS[1:3]))
    assert read(f"hf:{folder}").decode() == JOINED
    assert read(f"hf:{folder}::test") == b"NA\n007"
    with pytest.raises(ValueError, match="cannot read 'hf:.*::dev'"):
        read(f"hf:{folder}::dev")


def test_a_separate_validation_set_is_used_whole_and_not_trained_on(text, tmp_path):
    (tmp_path / "val.txt").write_text("held out")
    (tmp_path / "train.txt").write_bytes(text.read_bytes())
    config = compose_recipe([f"data.path={tmp_path}", f"data.val_path={tmp_path}/val.txt"])
    train, val = load_windows(config.data, Tokenizer())
    assert (bytes(train.tokens), bytes(val.tokens)) == (text.read_bytes(), b"held out")


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv", "a [1].parquet"])
def test_conversations_come_in_those_formats_too(name, tmp_path):
    from moe_recipes.corpus.conversations import conversations_in

    pairs = [[message["content"] for message in chat["messages"]] for chat in CHATS]
    rows = [{"prompt": ask, "completion": answer} for ask, answer in pairs]
    (tmp_path / name).write_bytes(FILES[name](rows if name == "a.csv" else CHATS))
    found = conversations_in(tmp_path / name, None)
    assert [chat.messages for chat in found] == [chat["messages"] for chat in CHATS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", gzip.compress(lines(ROWS), mtime=0)[:-20], "cannot read .*ended before"),
        ("a.txt.gz", b"plain", "cannot read .*Not a gzipped file"),
        ("a.parquet", b"PAR1 and no more", "cannot read .*a.parquet"),
        ("a.csv", b"text,id\none, two,3\n", "line 2, has more cells than the header"),
        ("a.csv", b'id,text\n1,"open\n2,b\n', "is not CSV"),
        ("a.json", b'[{"text": "a"}, {"text": 1}]', "item 2, has 1 under data.field"),
        ("a.txt", "ä\n".encode() * 99 + b"\xff", "line 100, has the byte 0xff"),
        ("a.tsv", b'id\ttext\n1\t"Hi\n2\tok\n3\tend"', "seems to hold other rows"),
        ("a.json", b'{\n  "data": []\n}', "must be one array"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named(name, content, message, read, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 64)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


def test_a_download_that_broke_off_and_an_archive_are_refused(read, tmp_path):
    packed = FILES["a.jsonl.zst"](ROWS)
    for damaged in (packed[:-9], packed[::-1]):
        (tmp_path / "a.jsonl.zst").write_bytes(damaged)
        with pytest.raises(ValueError, match="cannot read"):
            read(tmp_path / "a.jsonl.zst")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(__file__)
    with pytest.raises(ValueError, match="unpack it"):
        read(tmp_path / "a.tar.gz")


def test_a_folder_from_save_to_disk(read, tmp_path):
    pytest.importorskip("datasets").Dataset.from_list(ROWS).save_to_disk(tmp_path / "set")
    assert read(tmp_path / "set").decode() == JOINED


def test_a_table_without_the_column_stays_plain_text_and_says_so(read, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("a,b\n1,2")
    assert read(tmp_path / "a.csv") == b"a,b\n1,2"
    assert "its header has no 'text'" in capsys.readouterr().err


def test_pieces_do_not_depend_on_the_blocks():
    long = 30 * TEXT + 40000 * "x"
    blocks = [long[start : start + 7001] for start in range(0, len(long), 7001)]
    assert list(pieces_of(blocks)) == list(pieces_of([long]))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz"])
def test_memory_does_not_grow_with_a_file(name, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 2**16)
    peaks = []
    for count in (1, 500, 5000):  # The first warms up.
        stored = TEXT.encode() * count if name == "a.txt" else FILES[name](ROWS[:1] * count)
        (tmp_path / name).write_bytes(stored)
        tracemalloc.start()
        cached_tokens(tmp_path / name, "text", Tokenizer(), str(tmp_path / "cache"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
