# fairseq-hydra-train --config-dir "$(moe setup fairseq --path configs)" \
#   --config-name moe_lm task.data=DATA_BIN
hydra:
  run:
    dir: .  # So that relative paths mean what they do in fairseq-train.

common:
  log_format: simple

task:
  _name: language_modeling
  data: ???
  tokens_per_sample: 512

model:
  _name: transformer_lm_moe
  decoder_embed_dim: 512
  decoder_input_dim: ${.decoder_embed_dim}
  decoder_output_dim: ${.decoder_embed_dim}
  decoder_ffn_embed_dim: 2048
  decoder_layers: 6
  decoder_normalize_before: true
  share_decoder_input_output_embed: true
  moe_freq: 2
  moe_expert_count: 8
  moe_top_k: 2
  moe_gate_loss_wt: 0.01

criterion:
  _name: moe_cross_entropy

dataset:
  max_tokens: 2048

optimization:
  max_update: 50000
  lr: [5.0e-4]
  clip_norm: 1.0

optimizer:
  _name: adam
  adam_betas: (0.9, 0.98)
  weight_decay: 0.01

lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 4000
