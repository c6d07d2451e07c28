# @package _global_
# A transformers model, sparse already or upcycled, on your text or conversations.
defaults:
  - /finetune_schema
  - /training
  - _self_
  - /optimizer: adamw

model:
  name: ???  # On the Hugging Face Hub, or a folder.
  num_experts: null  # To upcycle a dense model with; by default 4.
  top_k: null  # Likewise; by default 2.
  dtype: null  # fp32 or bf16, to hold and save the weights in. By default they are saved as they came.
  quantize: null  # int8, fp8, int4, mxfp4 or nf4: the experts' weights as frozen codes. With LoRA, QLoRA.
  lora:
    rank: null  # null trains every weight.
    alpha: null  # By default twice the rank.

data:
  context: 256
  batch_size: 8
  val_tokens: 16384

optimizer:
  lr: 5.0e-5
  weight_decay: 0.0
  warmup_steps: 10

trainer:
  max_steps: null  # 200, unless epochs is given. With both, the run ends at the earlier.
  epochs: null
  activation_checkpointing: false
  validate_every: 100
  checkpoint_every: 100
  sharded_checkpoint: true
