"""For an adapter that reads or writes our checkpoints. It is slow to import."""

from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from moe_integrations.checkpoint.archives import (
    allowing_harmless_classes,
    as_plain_bytes,
    check_archive,
)
from moe_integrations.checkpoint.folder import Stored
from moe_integrations.checkpoint.location import Location
