"""Helpers for tests of quantised experts."""

import copy

import pytest
import torch

from moe_integrations import dequantize_experts


def dequantized(model):
    dequantize_experts(model := copy.deepcopy(model))
    return model


def assert_same_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, equal_nan=True)


def refuses(model, message, function, *arguments):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        function(*arguments)
    assert_same_state(model, before)
