"""What the Lightning recipes share: options, ranks, batches, checkpoints and logs."""
