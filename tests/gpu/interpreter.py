"""Triton's interpreter is chosen when Triton is imported, so it gets a process of its own."""

import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch


def _prepare():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("error", "Using")  # A fallback to another backend.


def interpreting():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)
