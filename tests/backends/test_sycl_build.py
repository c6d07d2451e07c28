"""How the SYCL kernels are built, with a stand-in for icpx. sycl_kernels.py runs the real ones."""

import pytest
import torch

from moe_backends.xpu import sycl

XPU = torch.device("xpu", 0)


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.version, "xpu", "20250302")

    def install(version, build=f'echo built >> {tmp_path}/log; for last; do :; done; : > "$last"'):
        script = f'if [ "$1" = --version ]; then echo Compiler {version}; else {build}; fi'
        (tmp_path / "icpx").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "icpx").chmod(0o755)

    sycl.packer.cache_clear()
    yield install
    sycl.packer.cache_clear()


def test_without_a_compiler_it_warns_once(install):
    with pytest.warns(UserWarning, match="icpx is not on PATH") as warned:
        assert [sycl.packer(XPU), sycl.packer(XPU)] == [None, None]
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        (["2026.0.1"], "oneAPI 2026, and this torch needs that of 2025"),
        (["2025.3.2", "echo no sycl.hpp >&2; exit 1"], "icpx failed: no sycl.hpp"),
        (["2025.3.2"], "packbits-.*so"),  # The stand-in's library is empty.
    ],
)
def test_the_warning_gives_the_reason(install, compiler, reason):
    install(*compiler)
    with pytest.warns(UserWarning, match=reason):
        assert sycl.packer(XPU) is None


def test_a_build_is_cached_by_compiler_and_torch(install, tmp_path, monkeypatch):
    install("2025.3.2")
    libraries = {sycl._built(), sycl._built()}
    install("2025.3.3")
    libraries.add(sycl._built())
    monkeypatch.setattr(torch, "__version__", "9.0")
    libraries.add(sycl._built())
    assert set((tmp_path / "moe-integrations").iterdir()) == libraries
    assert len(libraries) == (tmp_path / "log").read_text().count("built") == 3
