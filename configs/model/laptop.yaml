# @package _global_
# For lm: minutes on two CPU cores.
model:
  dim: 96
  layers: 3
  heads: 4
  hidden_dim: 128
  num_experts: 8
  top_k: 2

data:
  context: 64
  batch_size: 32

optimizer:
  lr: 5.0e-3
  warmup_steps: 60
