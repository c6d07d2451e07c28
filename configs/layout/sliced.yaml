expert_slices: 2
