"""The quick way for long runs of floats gives the figures of the general way."""

import ml_dtypes
import numpy as np
import pytest

from treevault.analysis import batches, blocks, to_json


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
)
def test_both_ways_agree(local, monkeypatch, dtype):
    monkeypatch.setattr(batches, "_BATCH_BYTES", 4 * 30_000)
    monkeypatch.setattr(blocks, "_BLOCK", 1500)
    random, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    for step in range(2):
        tree = {
            "usual": random.normal(size=70_001),
            "offset": 1000 + random.normal(size=9000),
            "huge": random.uniform(-1, 1, 9000) * float(info.max),
            "tiny": random.integers(3, size=9000) * float(info.smallest_subnormal),
            "constant": np.full(9000, -0.0 if step else 0.0),
            "bad": np.append(random.normal(size=70_000), [np.nan, np.inf]),
        }
        tree = {name: values.astype(dtype) for name, values in tree.items()}
        local.save("r", tree | {"retyped": np.arange(9000).astype(dtype if step else "f4")})

    def figures():
        return to_json([*local.stats("r@1"), *local.diff("r@0", "r@1").changes])

    quick = figures()
    monkeypatch.setattr(blocks, "_SHORTEST", 10**9)
    for one, other in zip(quick, figures(), strict=True):
        digits = 1e-6 if "relative" in one else 1e-11  # As the manual says of a diff.
        assert one == {
            name: pytest.approx(value, rel=digits, abs=0) if type(value) is float else value
            for name, value in other.items()
        }
