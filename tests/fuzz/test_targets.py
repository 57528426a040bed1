"""The fuzz targets keep working between runs of the fuzzer, and what it found stays fixed."""

import json
import random

import pytest

from tests.fuzz import targets
from tests.library.formats.shelf import Shelf
from tests.library.formats.trees import TYPES
from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.treespec import decode_treespec


@pytest.mark.parametrize("name", targets.NAMES)
def test_a_changed_byte_is_refused_or_survives_a_round_trip(name, tmp_path):
    shelf, rng = Shelf(tmp_path / "repository"), random.Random(0)
    seeds = targets.seeds(name, shelf)
    assert seeds
    for seed in filter(None, seeds):
        for _ in range(10):
            data = bytearray(seed)
            data[rng.randrange(len(data))] = rng.choice([*seed, 0, 255])
            targets.run(name, shelf, bytes(data))
    shelf.repository.close()


def test_a_treespec_context_cannot_hold_nan():
    spec = json.loads('[1, {"type": "demo.Box", "context": [NaN], "children_spec": []}]')
    with pytest.raises(InvalidInput):
        decode_treespec(spec, TYPES, lambda: 0)
