expert_parallel: 1
