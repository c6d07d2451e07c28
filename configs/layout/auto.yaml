expert_parallel: null  # Ranks with different experts; by default as many as can be.
