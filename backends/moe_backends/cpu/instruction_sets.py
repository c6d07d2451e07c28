"""The instruction sets that the kernels are compiled for. setup.py reads this too, without torch.

Each has a file of its name in csrc/instruction_sets, which says if it suits the processor.
"""

from typing import NamedTuple


class InstructionSet(NamedTuple):
    machine: str | None  # As `platform.machine()` names it. None is any.
    flags: tuple[str, ...]


COMMON_FLAGS = ("-std=c++17", "-O3", "-g0", "-fopenmp", "-ffp-contract=fast", "-fvisibility=hidden")

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_AVX512_BF16 = (*_AVX512, "-mavx512bf16")

# From the slowest to the fastest.
INSTRUCTION_SETS = {
    "portable": InstructionSet(None, ()),
    "avx2": InstructionSet("x86_64", _AVX2),
    "avx512": InstructionSet("x86_64", _AVX512),
    "avx512_bf16": InstructionSet("x86_64", _AVX512_BF16),
    "amx": InstructionSet("x86_64", (*_AVX512_BF16, "-mamx-tile", "-mamx-bf16")),
}
