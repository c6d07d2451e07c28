# @package _global_
# A transformers model, sparse already or upcycled, on your text.
defaults:
  - /finetune_schema
  - /training
  - _self_
  - /optimizer: adamw

model:
  name: ???  # On the Hugging Face Hub, or a folder.
  num_experts: null  # To upcycle a dense model with; by default 4.
  top_k: null  # Likewise; by default 2.

data:
  context: 256
  batch_size: 8
  val_tokens: 16384

optimizer:
  lr: 5.0e-5
  weight_decay: 0.0
  warmup_steps: 10

trainer:
  max_steps: 200
  validate_every: 100
  checkpoint_every: 100
  sharded_checkpoint: true
