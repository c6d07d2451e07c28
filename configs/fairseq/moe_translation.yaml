# fairseq-hydra-train --config-dir "$(moe setup fairseq --path configs)" \
#   --config-name moe_translation task.data=DATA_BIN
hydra:
  run:
    dir: .  # So that relative paths mean what they do in fairseq-train.

common:
  log_format: simple

task:
  _name: translation
  data: ???

model:
  _name: transformer_moe_iwslt_de_en
  encoder_embed_dim: 512
  encoder_ffn_embed_dim: 1024
  encoder_layers: 6
  decoder_embed_dim: 512
  decoder_ffn_embed_dim: 1024
  decoder_layers: 6
  share_decoder_input_output_embed: true
  dropout: 0.3
  moe_freq: 2
  moe_expert_count: 8
  moe_top_k: 2
  moe_gate_loss_wt: 0.01

criterion:
  _name: moe_label_smoothed_cross_entropy
  label_smoothing: 0.1

dataset:
  max_tokens: 4096

optimization:
  max_update: 50000
  lr: [5.0e-4]
  clip_norm: 1.0

optimizer:
  _name: adam
  adam_betas: (0.9, 0.98)
  weight_decay: 1.0e-4

lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 4000
