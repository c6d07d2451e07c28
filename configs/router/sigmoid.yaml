# As in DeepSeek-V3, a bias on the choice does most of the balancing.
scores: sigmoid
bias_rate: 1.0e-3
balance_weight: 1.0e-4
