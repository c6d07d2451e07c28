"""Tutel's launcher for MPI."""
