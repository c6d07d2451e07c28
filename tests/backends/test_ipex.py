"""IPEX is imported only if it fits. real_ipex.py has the tests that need it."""

import sys
from importlib import metadata

import pytest

from moe_backends.xpu import ipex


def missing(name):
    raise metadata.PackageNotFoundError(name)


@pytest.mark.parametrize(
    ("version", "message"),
    [(missing, "not installed.*extra"), (lambda _: "2.1.0", "needs torch 2.1")],
)
def test_it_is_refused_before_it_is_imported(version, message, monkeypatch):
    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setitem(sys.modules, "intel_extension_for_pytorch", None)
    with pytest.raises(ValueError, match=message):
        ipex.load()
