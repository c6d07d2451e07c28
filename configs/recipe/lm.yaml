# @package _global_
# A small byte-level decoder with MoE blocks.
defaults:
  - /lm_schema
  - _self_
  - /optimizer: adamw

data:
  path: null  # A text file. By default, the reference text that ships with Python.
  context: 64  # Bytes in a sequence.
  batch_size: 32  # Sequences in a step, on all ranks together.

model:
  dim: 96
  layers: 3
  heads: 4
  hidden_dim: 128
  num_experts: 8
  top_k: 2
  backend: auto

optimizer:
  lr: 5.0e-3
  weight_decay: 0.1
  warmup_steps: 60

trainer:
  devices: null  # By default every GPU, or two CPU ranks.
  expert_parallel: null  # Ranks with different experts; by default as many as can be. 1 replicates.
  reduce_dtype: null  # fp16 or bf16, for gradients on the wire.
  exchange_dtype: null  # bf16 or fp8, for tokens on the wire.
  max_steps: 1000
  precision: 32-true
  ipex: false  # Whether to apply ipex.optimize. It needs torch 2.8.
  gradient_clip_val: 1.0
  checkpoint_every: 500
