name: OneBitAdam
freeze_step: null  # The last step of AdamW; by default a fifth of the steps.
