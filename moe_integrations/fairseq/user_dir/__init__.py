"""Holds nothing but the folder for `--user-dir`, since fairseq puts this one on the path."""
