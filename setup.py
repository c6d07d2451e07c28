"""Finds the packages and builds the CPU kernels. The rest is in pyproject.toml."""

import os
import platform
from pathlib import Path

from setuptools import Extension, find_packages, setup

SOURCES = Path("backends/moe_backends/cpu/csrc")
FLAGS = ["-std=c++17", "-O3", "-g0", "-fopenmp", "-ffp-contract=fast", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VARIANTS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    VARIANTS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}
if sanitized := os.environ.get("MOE_ASAN"):  # `make test-asan` names the variants that it can run.
    VARIANTS = {variant: VARIANTS[variant] for variant in sanitized.split()}
    FLAGS += ["-O1", "-fsanitize=address"]  # With the checks, -O3 is slow to compile.

setup(
    package_dir={
        "moe_integrations": "moe_integrations",
        "moe_backends": "backends/moe_backends",
        "moe_recipes": "recipes/moe_recipes",
        "moe_configs": "configs",
    },
    packages=[
        *find_packages(include=["moe_integrations*"]),
        *find_packages("backends"),
        *find_packages("recipes"),
        "moe_configs",
    ],
    # A library for each instruction set, so that no wide instruction leaks into a narrower one.
    # They are plain shared libraries, which use the headers of neither Python nor torch.
    ext_modules=[
        Extension(
            f"moe_backends.cpu._kernels_{variant}",
            sources=[str(SOURCES / "api.cpp")],
            depends=[str(header) for header in sorted(SOURCES.glob("*.h"))],
            extra_compile_args=[*FLAGS, *flags],
            extra_link_args=["-fopenmp"],
            py_limited_api=True,
            optional=True,  # Without a compiler the package runs on the reference backend.
        )
        for variant, flags in VARIANTS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
