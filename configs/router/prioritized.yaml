# The cosine router, with batch-prioritised routing: a full expert drops its least confident tokens.
cosine_dim: 32
capacity_factor: 1.25
eval_capacity_factor: 0.0
seat_by: score
