"""A JAX loop's data iterator and nested metrics, with grain itself."""

from itertools import islice

import grain
import jax.numpy as jnp
import pytest

from treevault.attrs import track


def from_dataset():
    return iter(grain.MapDataset.range(20).shuffle(0).repeat().batch(2).to_iter_dataset())


def from_loader():
    sampler = grain.samplers.IndexSampler(20, grain.sharding.NoSharding(), True, None, 0)
    return iter(
        grain.DataLoader(data_source=grain.sources.RangeDataSource(0, 20, 1), sampler=sampler)
    )


@pytest.mark.parametrize("make", [from_dataset, from_loader])
def test_an_iterator_goes_on_where_it_was_saved(local, make):
    used, fresh = make(), make()
    list(islice(used, 7))
    saved = local.save("run", {"data": track(used)}, metrics={"train": {"loss": jnp.float32(2)}})
    local.load("run", into={"data": track(fresh)})
    assert repr(list(islice(fresh, 20))) == repr(list(islice(used, 20)))
    assert saved.metrics == {"train/loss": 2}
