defaults:
  - _self_
  - recipe: lm
  - override hydra/job_logging: disabled
  - override hydra/hydra_logging: disabled

seed: 0
output_dir: runs/${now:%Y-%m-%d_%H-%M-%S}
overwrite: false  # Whether to write over a run that is in output_dir.
resume: null  # A checkpoint to go on from.

hydra:
  output_subdir: null
  run:
    dir: .
