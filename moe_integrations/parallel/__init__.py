"""Training on many ranks: layouts, gradient synchronisation, clipping, state and uneven ranks."""
