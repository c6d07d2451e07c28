"""The MoE layer: a router, an exchange and experts, and the auxiliary loss of their calls."""
