# @package _global_
# For lm: a workstation, or one GPU.
model:
  dim: 256
  layers: 6
  heads: 4
  hidden_dim: 256
  num_experts: 16
  top_k: 2

data:
  context: 256
  batch_size: 32

optimizer:
  lr: 2.0e-3
  warmup_steps: 200

trainer:
  max_steps: 5000
