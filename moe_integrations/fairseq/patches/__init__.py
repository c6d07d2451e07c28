"""What fairseq's trainer must do differently for experts. A dense model passes through."""

from moe_integrations.fairseq.patches import (  # noqa: F401
    aux_loss,
    checkpoints,
    compression,
    gradients,
    rank_files,
    refusals,
    sharding,
    uneven_batches,
)
