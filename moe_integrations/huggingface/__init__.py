"""transformers models on our kernels and layouts.

Importing this registers `experts_implementation="moe_integrations"`, and the upcycled model types.
"""

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moe_integrations._toolkit.layers import LIBRARIES, OBSERVERS, Library
from moe_integrations._toolkit.training import ADOPTERS
from moe_integrations.huggingface.adopt import adopt
from moe_integrations.huggingface.layer import IMPLEMENTATION, experts_forward
from moe_integrations.huggingface.load import from_pretrained
from moe_integrations.huggingface.lora import patch_peft
from moe_integrations.huggingface.observe import routed_experts
from moe_integrations.huggingface.quantized import describe_in_configs, find_matrices
from moe_integrations.huggingface.trainer import moe_trainer
from moe_integrations.huggingface.upcycling import register_model_types, upcycle

__all__ = ["from_pretrained", "moe_trainer", "upcycle"]

ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
ADOPTERS.append(adopt)
LIBRARIES.append(Library(find_matrices, describe_in_configs))
OBSERVERS.append(routed_experts)
register_model_types()
patch_peft()
