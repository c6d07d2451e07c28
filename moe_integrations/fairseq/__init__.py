"""Importing this gives fairseq the MoE architectures, and patches its trainer for them.

`moe setup fairseq` makes every `import fairseq` do so. The public surface is the flags, and
`register_moe`.
"""

import fairseq

if not fairseq.__version__.startswith(("0.12.2", "0.12.3")):
    raise ImportError(f"fairseq is {fairseq.__version__}; the MoE architectures need 0.12.2 or .3")

from moe_integrations.fairseq import command_line, criteria, optimizers, trainer  # noqa: F401
from moe_integrations.fairseq.models import register_moe

__all__ = ["register_moe"]
