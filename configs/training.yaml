# What the Lightning recipes share.
defaults:
  - _self_
  - layout: auto
  - compression: none
  - accelerator: auto
  - logger: [csv, tensorboard]

init_from: null  # A run or checkpoint whose weights to start from, at step 0.

trainer:
  devices: null  # Ranks. By default every GPU, or two CPU ranks.
  max_steps: 1000
  accumulate_grad_batches: 1  # Passes into which a rank splits its share of a step.
  gradient_clip_val: 1.0
  log_every: 10
  validate_every: 250
  checkpoint_every: 500
  keep_checkpoints: 1  # Above 1, that many stay, as step-N.ckpt.
  keep_best: false  # Also keep best.ckpt, at the lowest val_loss.
  sharded_checkpoint: false  # A folder that each rank writes to, in place of one gathered file.
