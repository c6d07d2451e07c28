"""What the site takes from the README, and how it shows a docstring."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

README = (Path(__file__).parents[1] / "README.md").read_text("utf-8").replace("](docs/", "](")


def on_config(config: MkDocsConfig) -> None:
    config.nav = [{"Home": "index.md"}]
    for section in README.partition("## Manual")[2].split("\n### ")[1:]:
        rows = re.findall(r"^\| \[(.+?)\]\((.+?)\) \|", section, re.M)
        config.nav.append({section.partition("\n")[0]: [{title: page} for title, page in rows]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    files.append(File.generated(config, "index.md", content=README))


class Docstrings(griffe.Extension):
    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        """A record's field is described by the comment on its line."""
        if field := re.fullmatch(r"\w+: .*  # (.*)", attr.source):
            attr.docstring = griffe.Docstring(field[1], parent=attr)

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """`Args:` as a list. An entry may name several, which griffe's parsers do not allow."""
        if obj.docstring and "\nArgs:\n" in obj.docstring.value:
            text, arguments = obj.docstring.value.split("\nArgs:\n")
            listed = re.sub(r"^    (\w[\w,\s]*):", r"- **\1**:", arguments, flags=re.M)
            obj.docstring.value = f"{text}\n{listed}"
