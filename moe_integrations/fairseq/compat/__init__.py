"""What fairseq needs to run at all, with any model. Each change replaces a crash."""

from moe_integrations.fairseq.compat import cpu, libraries  # noqa: F401
