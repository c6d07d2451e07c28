"""The `vision` recipe: a small MoE vision transformer that classifies images."""
