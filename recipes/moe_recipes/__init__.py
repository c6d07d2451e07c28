"""The `moe-train` and `moe` commands."""
