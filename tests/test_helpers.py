"""Helpers live in helper modules, so that a file of tests can change without breaking another."""

import ast
import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


def imports_of_tests(source):
    nodes = ast.walk(ast.parse(source))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    return [line for line in imports if re.search(r"\btest_", line)]


def test_nothing_imports_from_a_file_of_tests():
    found = {path: imports_of_tests(path.read_bytes()) for path in TESTS.rglob("*.py")}
    assert {path: lines for path, lines in found.items() if lines} == {}


@pytest.mark.parametrize(
    "line", ["from tests.a.test_b import c", "from . import test_b as b", "import tests.test_b"]
)
def test_each_form_of_import_is_found(line):
    assert imports_of_tests(f"def f():\n    {line}") == [line]
