"""Triton's interpreter is chosen when Triton is imported, so it gets processes of its own."""

import os
import subprocess
import sys
from pathlib import Path


def python_interpreting(*arguments):
    """The output of Python with these arguments. A fallback to another backend is an error."""
    variables = {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "error:Using"}
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | variables,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def call_interpreting(function):
    python_interpreting("-c", f"import {function.__module__} as m; m.{function.__name__}()")
