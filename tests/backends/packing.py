"""Bad arguments, which every packer must refuse."""

import pytest
import torch


def check_refusals(backend):
    ones, bits = torch.ones, torch.ones(1, 1, 1, dtype=torch.uint8)
    calls = {
        "bits has shape .1.": lambda: backend.unpack_signs(bits[0, 0], 9),
        "n is -1": lambda: backend.unpack_signs(bits[0, 0, :0], -1),
        "x has shape": lambda: backend.compress_signs(ones(3), ones(4)),
        "x has dtype": lambda: backend.compress_signs(ones(3).half(), ones(3)),
        "error has stride 2": lambda: backend.feed_back(ones(2), ones(4)[::2], ones(())),
        "scale has shape": lambda: backend.feed_back(ones(2), ones(2), ones(0)),
        "a row of 9 bits": lambda: backend.expand_signs(bits, ones(1, 1), ones(9)),
        "scales has shape .1, 2.": lambda: backend.expand_signs(bits, ones(1, 2), ones(8)),
        "x is torch.uint8": lambda: backend.quantize_rows(bits[0]),
        "scales has shape .2.": lambda: backend.dequantize_rows(bits[0], ones(2), torch.float32),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
