"""The shapes that are timed."""

from typing import NamedTuple


class Shape(NamedTuple):
    tokens: int
    model_dim: int
    hidden_dim: int
    num_experts: int
    top_k: int
    activation: str
    training: bool = True  # Forward and backward; otherwise forward only.


SHAPES = {
    "coarse": Shape(4096, 512, 2048, 8, 2, "relu"),
    "fine": Shape(4096, 512, 128, 64, 8, "swiglu"),
    "many": Shape(8192, 256, 256, 256, 2, "swiglu"),
    "decode": Shape(8, 1024, 512, 64, 8, "swiglu", training=False),
}
