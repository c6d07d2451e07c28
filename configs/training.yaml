# What the Lightning recipes share.
defaults:
  - _self_
  - layout: auto
  - compression: none
  - accelerator: auto
  - logger: [csv, tensorboard]

trainer:
  devices: null  # Ranks. By default every GPU, or two CPU ranks.
  max_steps: 1000
  accumulate_grad_batches: 1  # Passes into which a rank splits its share of a step.
  gradient_clip_val: 1.0
  log_every: 10
  validate_every: 250
  checkpoint_every: 500
  sharded_checkpoint: false  # A folder that each rank writes to, in place of one gathered file.
