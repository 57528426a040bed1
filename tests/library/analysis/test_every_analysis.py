import json
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import treevault
from treevault.analysis import to_json
from treevault_schemas.limits import GiB, MiB

LONG = os.environ.get("TREEVAULT_LONG")


def ask_everything(vault):
    diff, stats = vault.diff("r@0", "r@1"), vault.stats("r@1")
    assert vault.first_nonfinite("r") is None
    vault.average(["r@0", "r@1"], "mean")
    return diff, stats


@pytest.mark.slow
def test_memory_does_not_grow_with_a_leaf(local):
    size = (4 * GiB + MiB if LONG else 192 * MiB) // 4
    for value in (1, 3):
        local.save("r", np.broadcast_to(np.float32(value), (size // 1024, 1024)))
    tracemalloc.start()
    try:
        diff, [stats] = ask_everything(local)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 150 * MiB
    assert (diff.changes[0].elements, stats.histogram) == (size, (size,))
    assert local.stats("mean")[0].mean == 2


def test_many_small_arrays_take_few_reads(local, reads):
    count = 100_000 if LONG else 4000
    for step in range(2):
        local.save("r", [np.full(1 + n % 7, n + 2.0 * step) for n in range(count)])
    diff, stats = ask_everything(local)
    assert len(reads) < 100
    assert [change.max_abs for change in diff.changes] == [2] * count
    assert [leaf.mean for leaf in stats] == list(range(2, count + 2))
    assert [leaf[0] for leaf in local.load("mean")] == list(range(1, count + 1))


def test_over_a_url_the_server_does_the_reading(server, monkeypatch):
    with treevault.open(server.url) as vault:
        for step in range(2):
            vault.save("r", [np.full(100_000, 2.0 * step)])
        for method in ("fetch", "lease", "manifest"):
            monkeypatch.setattr(vault.store, method, lambda *_: pytest.fail("a download"))
        diff, [stats] = ask_everything(vault)
        assert (diff.changes[0].max_abs, stats.mean, vault.stats("mean")[0].mean) == (2, 2, 1)


def test_neither_torch_nor_jax_is_imported():
    code = "import sys, treevault.analysis; sys.exit(bool({'torch', 'jax'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("error::RuntimeWarning:treevault")
@pytest.mark.slow
def test_every_tree_of_the_corpus_can_be_analysed(local):
    from tests import corpus

    previous = local.save("r", None).ref
    for name, make in corpus.EXACT.items():
        tree = make()
        first, second = (local.save("r", tree).ref for _ in range(2))
        assert local.diff(first, second).changes == (), name
        json.dumps(to_json([local.diff(previous, first), local.stats(first)]), allow_nan=False)
        local.average([first, second], "mean")
        assert local.inspect("mean").content.digest == local.inspect(first).content.digest, name
        previous = first
