"""Strict comparison of nested data."""

import numpy as np
import torch

from resumable._format.tree import children


def assert_same(actual, wanted, path="data"):
    if isinstance(wanted, torch.Tensor):
        assert (actual.dtype, actual.shape, actual.layout) == (wanted.dtype, wanted.shape, wanted.layout), path
        actual, wanted = (x.dequantize() if x.is_quantized else x.to_dense() for x in (actual, wanted))
        assert repr(actual.tolist()) == repr(wanted.tolist()), path
        return
    assert type(actual) is type(wanted), path
    if isinstance(wanted, np.ndarray):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes()), path
    elif children(wanted) is None:
        assert actual == wanted, path
    else:
        found, expected = dict(children(actual)), dict(children(wanted))
        assert list(found) == list(expected), path
        for attribute in ("maxlen", "default_factory"):
            assert getattr(actual, attribute, None) == getattr(wanted, attribute, None), path
        for key, item in expected.items():
            assert_same(found[key], item, f"{path}/{key}")
