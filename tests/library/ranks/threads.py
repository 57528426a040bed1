"""A job of threads, each with a store of its own, that saves NumPy arrays in shards."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch.distributed as dist

import treevault
from treevault.adapters.torch.group import StoreBoard
from treevault.objects.codecs import Shards
from treevault.objects.flatten import flatten
from treevault.ranks.board import Job
from treevault.ranks.meeting import Ranks
from treevault.saving.assignment import Listing
from treevault.saving.capture import capture_all
from treevault.saving.prepare import Prepared
from treevault.saving.save import save
from treevault.transfer.sources import source_of
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.tree.arrays import Sharded


class Threads:
    def __init__(self, location, size):
        board = StoreBoard(dist.HashStore())
        self.jobs = [Job(board, rank, size) for rank in range(size)]
        self.stores = [treevault.open(location).store for _ in range(size)]
        self.vault = treevault.Vault(self.stores[0])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for store in self.stores:
            store.close()

    def each(self, program):
        with ThreadPoolExecutor(len(self.jobs)) as threads:
            groups = [Ranks(job, 30) for job in self.jobs]
            return list(threads.map(program, self.stores, groups))

    def rows(self, rank, array):
        """The rank's one box of an array that is split along its first axis."""
        start, end = (len(array) * r // len(self.jobs) for r in (rank, rank + 1))
        return [(slice(start, end), *(slice(0, size) for size in array.shape[1:]))]

    def save(self, run, tree, boxes=None, step=None):
        """`tree` is a dict of arrays, or gives one for a rank. `boxes` gives a rank's slices."""

        def program(store, group):
            own = tree(group.rank) if callable(tree) else tree
            flat = flatten(own)
            captured, lives = (
                dict(capture_all(flat)),
                dict(zip(own, flat.tree.children, strict=True)),
            )
            sharded = sorted(name for name in own if type(own[name]) is np.ndarray)
            for name in sharded:
                cuts = (boxes or self.rows)(group.rank, own[name])
                held = [
                    (tuple(s.start for s in cut), own[name][cut].shape, source_of(own[name][cut]))
                    for cut in cuts
                ]
                captured[lives[name]] = Shards(Sharded(()), held)
            listing = Listing({lives[name]: [f"[{name!r}]"] for name in sharded})
            prepared = Prepared(flat, captured, {}, group, listing)
            return save(store, prepared, Commit(run, step), False)

        return self.each(program)[0]
