"""Runs the tests on kernels that are built with AddressSanitizer.

It cannot see what real tiles read and write, so `amx` is emulated, on any processor.
"""

import pytest

# GCC 12 leaves the scope marks of inlined vectors on the stack, and then blames other variables.
SANITIZER = "-fsanitize=address", "-fno-sanitize-address-use-after-scope"


@pytest.fixture(scope="session", autouse=True)
def _sanitized_kernels(tmp_path_factory):
    # Not at the top: torch must be imported after conftest.py has set the environment.
    from moe_backends.cpu import library
    from moe_backends.cpu.instruction_sets import INSTRUCTION_SETS
    from tests.backends.native.build import HERE, build_kernels

    folder = tmp_path_factory.mktemp("sanitized")
    builds = {
        name: (f"instruction_sets/{name}.h", row.flags)
        for name, row in INSTRUCTION_SETS.items()
        if not library.why_unusable(name)
    }
    vectors = builds.get("avx512", (None, ("-DMOE_EMULATE_AVX512", "-Wno-psabi")))[1]
    builds["amx"] = HERE / "emulated_amx.h", vectors
    for name, (header, flags) in builds.items():
        path = folder / f"_kernels_{name}.so"
        build_kernels("g++", header, (*flags, *SANITIZER), path)
        assert b"__asan_report" in path.read_bytes()
    for name in INSTRUCTION_SETS.keys() - builds.keys():  # Each says that the processor lacks it.
        for installed in library._FOLDER.glob(f"_kernels_{name}.*"):
            (folder / installed.name).symlink_to(installed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "_FOLDER", folder)
        patch.setitem(INSTRUCTION_SETS, "amx", INSTRUCTION_SETS["portable"])
        library.load.cache_clear()
        library.load("amx")  # Or its tests would skip.
        yield
