# As in GShard, an expert drops what exceeds its capacity, though not in evaluation.
capacity_factor: 1.25
eval_capacity_factor: 0.0
