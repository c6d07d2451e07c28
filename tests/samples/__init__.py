"""A small file of each stored format, in each of its versions."""

from pathlib import Path

SAMPLES = Path(__file__).parent
