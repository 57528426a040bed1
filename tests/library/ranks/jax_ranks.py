"""What each process does in the tests of jax.distributed."""

import os
import time
from unittest.mock import patch

import jax
import numpy as np

import treevault
from tests.library.ranks.ranks import play
from treevault.adapters.jax.private import coordination_client
from treevault.ranks import choice
from treevault.transfer.writer import Writer

WHOLE = np.arange(64 * 8, dtype=np.float32).reshape(64, 8)


def sharding(shape, *spec):
    return jax.NamedSharding(
        jax.sharding.Mesh(np.reshape(jax.devices(), shape), ("x", "y")), jax.P(*spec)
    )


def spread(*layout):
    return jax.make_array_from_callback(WHOLE.shape, sharding(*layout), WHOLE.__getitem__)


def save(location):
    tree = {
        "w": spread((2, 2), "x", "y"),
        "all": spread((2, 2)),
        "rank": treevault.PerRank(jax.process_index()),
    }
    return treevault.open(location).save_async("run", tree).result().ref


def load(location):
    wanted = sharding((4, 1), None, "x")
    like = jax.ShapeDtypeStruct(WHOLE.shape, "float32", sharding=wanted)
    tree = treevault.open(location).load(
        "run", like={"w": like, "all": like, "rank": treevault.PerRank(0)}
    )
    shards = [*tree["w"].addressable_shards, *tree["all"].addressable_shards]
    return [
        tree["w"].sharding == wanted,
        [np.array_equal(s.data, WHOLE[s.index]) for s in shards],
        tree["rank"].tree,
    ]


def disagree(location):
    treevault.open(location).save("failed", {"w": spread((2, 2), "x"), "n": jax.process_index()})


def mapped(location):
    """`pmap` gives arrays that are local to each process, so nothing shows that they differ."""
    vault, found = treevault.open(location), []
    for run, value in (("equal", 1), ("unequal", jax.process_index())):
        try:
            with patch.object(choice, "GRACE_SECONDS", 0):
                found.append(vault.save(run, jax.pmap(abs)(np.full((2, 3), value))).ref)
        except treevault.TreeMismatch:
            found.append("refused")
    return found


def stay_away(location):
    if jax.process_index() == 0:
        treevault.open(location, rank_timeout=0.5).save("failed", spread((2, 2), "x"), step=0)


def load_around_a_save(location):
    vault, rank = treevault.open(location, rank_timeout=60), jax.process_index()
    coordination_client().wait_at_barrier("given up", 60_000)
    vault.save("moving", spread((2, 2), "x"), step=1)
    like = jax.ShapeDtypeStruct(WHOLE.shape, "float32", sharding=sharding((2, 2), "x"))
    if rank:
        coordination_client().wait_at_barrier("saved", 60_000)
    with patch.object(choice, "GRACE_SECONDS", 0):
        loaded = vault.load("moving", like=like)
    if not rank:
        vault.save("moving", -WHOLE, step=2)
        coordination_client().wait_at_barrier("saved", 60_000)
    return all(np.array_equal(s.data, WHOLE[s.index]) for s in loaded.addressable_shards)


def shut_down_during_a_save(location):
    vault = treevault.open(location)
    commit = Writer.commit
    Writer.commit = lambda *arguments: time.sleep(0.3) or commit(*arguments)
    pending = vault.save_async("last", spread((2, 2), "x"), step=7)
    jax.distributed.shutdown()
    return pending.result().ref


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(
        address,
        2,
        int(os.environ["RANK"]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    play(globals())
