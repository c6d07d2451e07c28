"""Tutel's checkpoint files: one for each rank."""
