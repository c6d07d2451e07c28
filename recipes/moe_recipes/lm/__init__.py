"""The `lm` recipe: a decoder with MoE blocks, trained from scratch."""
