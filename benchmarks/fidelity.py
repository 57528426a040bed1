"""How many of the corpus's trees each checkpointer gives back exactly, changes, or refuses.

    python -m benchmarks.fidelity [--list]

Each is used as its docs advise. `torch.load` keeps `weights_only`, with the user's own classes
allowed. DCP and Orbax restore into a template: the same tree with its arrays zeroed and its Python
numbers and strings blanked. Only treevault and `torch.load` get no template, unless a tree holds
functions.
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint
import safetensors.flax
import safetensors.numpy
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import treevault
from benchmarks.render import markdown_table
from tests import corpus
from tests.corpus.compare import differences

CASES = corpus.EXACT | corpus.WITH_FUNCTIONS | corpus.REFUSED
OUTCOMES = ("exact", "changed silently", "refused at save", "failed at load")


def blanked(tree):
    """A fresh tree as a resuming program has it. Changes dicts and lists where they are."""
    if type(tree) in (bool, int, float, str):
        return type(tree)()
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            tree[key] = blanked(tree[key])
    elif isinstance(tree, torch.Tensor) and tree.layout is torch.strided and not tree.is_quantized:
        tree.detach().zero_()
    elif type(tree) is np.ndarray and tree.flags.writeable and tree.dtype.kind in "iufc":
        tree[...] = 0
    elif isinstance(tree, jax.Array) and jax.numpy.issubdtype(tree.dtype, np.number):
        return jax.numpy.zeros_like(tree)
    return tree


def with_treevault(make, path):
    with treevault.open(path) as vault:
        yield vault.save("run", make())
        yield vault.load("run", like=make() if make in corpus.WITH_FUNCTIONS.values() else None)


def with_torch(make, path):
    yield torch.save(make(), path)
    own = [cls for cls in vars(corpus.classes).values() if isinstance(cls, type)]
    with torch.serialization.safe_globals([*own, corpus.classes.Outer.Inner]):
        yield torch.load(path, weights_only=True)


def with_safetensors(make, path):
    tree = make()
    first = next(iter(tree.values()), None)
    module = (
        safetensors.torch
        if isinstance(first, torch.Tensor)
        else safetensors.flax
        if isinstance(first, jax.Array)
        else safetensors.numpy
    )
    yield module.save_file(tree, path)
    yield module.load_file(path)


def with_dcp(make, path):
    yield dcp.save(make(), checkpoint_id=path)
    template = blanked(make())
    dcp.load(template, checkpoint_id=path)
    yield template


def with_orbax(make, path):
    # Unlike StandardCheckpointer, this one takes strings too.
    with orbax.checkpoint.PyTreeCheckpointer() as checkpointer:
        yield checkpointer.save(path, make())
        template = blanked(make())
        arguments = orbax.checkpoint.checkpoint_utils.construct_restore_args(template)
        yield checkpointer.restore(path, item=template, restore_args=arguments)


ROUTES = {
    "treevault": with_treevault,
    "torch.save": with_torch,
    "safetensors": with_safetensors,
    "DCP": with_dcp,
    "Orbax": with_orbax,
}


def outcome(route, make) -> str:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        steps = route(make, Path(folder, "checkpoint"))
        for failure in ("refused at save", "failed at load"):
            try:
                result = next(steps)
            except (Exception, dcp.CheckpointException):
                return failure
        try:
            return "changed silently" if differences(make(), result) else "exact"
        finally:
            steps.close()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    treevault.register_module(corpus.classes)
    cases = {
        name: make for name, make in CASES.items() if name != "cycle"
    }  # It has no end to compare.
    found = {
        name: {case: outcome(route, make) for case, make in cases.items()}
        for name, route in ROUTES.items()
    }
    if "--list" in sys.argv:
        print(
            markdown_table(
                ["", *ROUTES], [[case, *(found[name][case] for name in ROUTES)] for case in cases]
            ),
            end="\n\n",
        )
    counts = [
        [name, *(Counter(found[name].values())[word] for word in OUTCOMES)] for name in ROUTES
    ]
    print(markdown_table([f"{len(cases)} trees", *OUTCOMES], counts))
