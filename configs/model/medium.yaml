# @package _global_
# For lm: the GPUs of one host.
model:
  dim: 768
  layers: 12
  heads: 12
  hidden_dim: 512
  num_experts: 32
  top_k: 4

data:
  context: 1024
  batch_size: 128

optimizer:
  lr: 6.0e-4
  warmup_steps: 1000

trainer:
  max_steps: 20000
  accumulate_grad_batches: 2
  sharded_checkpoint: true
