# @package _global_
# A decoder with MoE blocks, trained from scratch. The model's preset sets the batch and the rate.
defaults:
  - /lm_schema
  - /training
  - _self_
  - /model: laptop
  - /router: softmax
  - /data: bytes
  - /optimizer: muon

optimizer:
  weight_decay: 0.1
