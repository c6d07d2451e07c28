cosine_dim: 32
