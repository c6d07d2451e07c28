# @package _global_
# For lm: the sizes of OLMoE-1B-7B, for many GPUs.
model:
  dim: 2048
  layers: 16
  heads: 16
  hidden_dim: 1024
  num_experts: 64
  top_k: 8

data:
  context: 4096
  batch_size: 1024

optimizer:
  lr: 4.0e-4
  warmup_steps: 2500

trainer:
  max_steps: 100000
  accumulate_grad_batches: 16
  sharded_checkpoint: true
