"""Runs a layer and compares it with the float64 reference."""

import ml_dtypes
import numpy as np

from fixtures.attention_layer import fused, run

from .reference import reference


def assert_close(got, expected, where):
    """Within one rounding of the type, or 2e-5; for int8, a rare tie may fall the other way."""
    dtype = got.dtype
    got, expected = got[where].astype(float), expected[where].astype(float)
    if dtype == np.int8:
        np.testing.assert_allclose(got, expected, atol=1)
    else:
        step = float(ml_dtypes.finfo(dtype).eps)
        floor = 2**-9 if dtype.itemsize == 1 else max(2e-5, step / 2)
        np.testing.assert_allclose(got, expected, rtol=step, atol=floor, equal_nan=False)
    if dtype.itemsize == 1:
        assert np.count_nonzero(got != expected) <= 1 + got.size // 1000


def check(feed, settings, back_end, model=None, threads=1):
    """Copying, and in place where the step fits. Returns the results of the former."""
    model = model or fused(feed, settings)
    like, specified = reference(feed, settings)
    results = run(model, feed, back_end, like, threads=threads)
    output = reference(feed, settings, stored=results[1:])[0][0]
    for got, expected, where in zip(results, [output, *like[1:]], specified, strict=True):
        assert_close(got, expected, where)
    if like[1].shape == feed["past_key"].shape:
        shared = {name: array.copy() for name, array in feed.items()}
        in_place = run(model, shared, back_end, like, in_place=True, threads=threads)
        for got, expected, where in zip(in_place, results, specified, strict=True):
            assert got[where].tobytes() == expected[where].tobytes()
    return results
