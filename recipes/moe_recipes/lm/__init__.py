"""The `lm` recipe: a small byte-level decoder with MoE blocks."""
