"""The Hydra configuration of `moe-train`."""
