import random
from functools import cache

import pytest

from moe_recipes.setup.command import require_fairseq
from tests.fairseq.commands import MOE, run

# In batches of 4, neither two nor four ranks share these evenly.
SENTENCES = {"train": 60, "valid": 20, "test": 4}


@pytest.fixture(scope="session")
def fairseq():
    try:
        require_fairseq()
    except ValueError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A language and its word-for-word translation."""
    folder, generator = tmp_path_factory.mktemp("text"), random.Random(0)
    for split, count in SENTENCES.items():
        lines = [
            " ".join(generator.choices("abcdef", k=generator.randint(2, 9))) for _ in range(count)
        ]
        (folder / f"{split}.lo").write_text("\n".join(lines) + "\n")
        (folder / f"{split}.up").write_text("\n".join(lines).upper() + "\n")
    return folder


def preprocess(text, folder, suffix, flags):
    prefixes = [f"--{split}pref {text}/{split}{suffix}" for split in SENTENCES]
    run("preprocess", *prefixes, "--destdir", folder, flags)
    return folder


@pytest.fixture(scope="session")
def pairs(fairseq, text, tmp_path_factory):
    return preprocess(text, tmp_path_factory.mktemp("pairs"), "", "-s lo -t up")


@pytest.fixture(scope="session")
def sentences(fairseq, text, tmp_path_factory):
    return preprocess(text, tmp_path_factory.mktemp("sentences"), ".lo", "--only-source")


@pytest.fixture(scope="session")
def trained(pairs, tmp_path_factory):
    """The folder and the output of a run of the small MoE, which is made once."""

    @cache
    def train(flags, ranks=1):
        folder = tmp_path_factory.mktemp("run")
        return folder, run("train", pairs, MOE, flags, "--save-dir", folder, ranks=ranks)

    return train
