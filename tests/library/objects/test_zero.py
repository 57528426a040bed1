import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from treevault.objects.zero import Zero
from treevault_schemas.errors import InvalidInput


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("float32", ["f4", ">f4", np.float32, np.dtype("f4"), torch.float, jnp.float32]),
        ("bfloat16", [ml_dtypes.bfloat16, torch.bfloat16, jnp.bfloat16]),
        ("bool", [bool, np.bool_, torch.bool]),
        ("complex32", [torch.complex32]),
    ],
)
def test_every_spelling_of_a_dtype_gives_the_same_zero(name, spellings):
    assert Zero((2,), name).dtype == name
    assert {Zero(torch.Size([2]), dtype) for dtype in spellings} == {Zero(np.int64(2), name)}


def test_a_stored_dtype_name_is_accepted_again():
    zero = Zero((2,), jax.dtypes.float0)
    assert Zero(zero.shape, zero.dtype) == zero


def test_it_is_frozen_and_picklable():
    zero = Zero((2, 0), "int8")
    assert pickle.loads(pickle.dumps(zero)) == zero
    with pytest.raises(AttributeError):
        zero.shape = ()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((-1,), "int8"),
        ((1.5,), "int8"),
        (None, "int8"),
        ((2**62, 4), "int8"),
        ((1,), None),
        ((1,), "flaot32"),
        ((1,), object),
        ((1,), torch.qint8),
    ],
)
def test_what_no_array_could_be_is_refused(shape, dtype):
    with pytest.raises(InvalidInput):
        Zero(shape, dtype)
