"""Callbacks that work under any strategy."""
