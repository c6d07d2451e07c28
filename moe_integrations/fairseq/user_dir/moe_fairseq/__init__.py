"""The folder to give as `--user-dir` to a fairseq that `moe setup fairseq` has not set up."""

import sys

try:
    import moe_integrations.fairseq  # noqa: F401
except ImportError as error:
    sys.exit(f"--user-dir: {error}")
