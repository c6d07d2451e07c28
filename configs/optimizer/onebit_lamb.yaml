name: OneBitLamb
lr: 1.0e-2
freeze_step: null  # The last uncompressed step; by default a fifth of the steps.
factor_max: 1.0  # Tensors with little compression noise, such as sharded experts, go straight to it.
