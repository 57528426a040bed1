"""Looking into a checkpoint and cutting it up, and loading very many small tensors."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import treevault
from benchmarks.bucket import distant_store
from benchmarks.measure import Report, interleaved, ratio, seconds
from treevault_schemas.chunks.chunk import CHUNK_SIZE

OURS = "treevault"
PEAK_OF_READING_IN_TURN = """
import re, sys, torch, treevault
def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
with treevault.open(sys.argv[1]) as vault:
    tree, before = vault.load("layers", lazy=True), kilobytes("VmRSS")
    for lazy in tree.values():
        lazy[...]
    print((kilobytes("VmHWM") - before) * 1024 - max(lazy.nbytes for lazy in tree.values()))
"""


def wide(report: Report, folder: Path, rounds: int) -> None:
    """Every trial of ours opens the vault anew, as safetensors opens its file."""
    names = [
        f"layers.{a}.experts.{b}.{c}.weight" for a in range(60) for b in range(128) for c in "abc"
    ]
    tensors = {name: torch.randn(64, 64).bfloat16() for name in names}
    save_file(tensors, file := folder / "wide.safetensors")
    with treevault.open(folder / "vault") as vault:
        vault.save("wide", tensors)

    def some_of_theirs() -> object:
        with safe_open(file, "pt") as opened:
            return [opened.get_tensor(name).clone() for name in names[::230][:100]]

    def some_of_ours(vault: treevault.Vault) -> object:
        tree = vault.load("wide", lazy=True)
        return [tree[name][...] for name in names[::230][:100]]

    def into_theirs() -> None:
        for name, tensor in load_file(file).items():
            tensors[name].copy_(tensor)

    for what, ours, theirs, limit in (
        ("open lazily and read 100", some_of_ours, some_of_theirs, 3),
        (
            "load",
            lambda vault: vault.load("wide"),
            lambda: {name: tensor.clone() for name, tensor in load_file(file).items()},
            1,
        ),
        ("`into=`", lambda vault: vault.load("wide", into=tensors), into_theirs, 1),
    ):
        trials = {OURS: partial(_opened, folder, ours), "safetensors": partial(seconds, theirs)}
        report.add("23,040 tensors of 8 kB", what, figures := interleaved(trials, rounds))
        measure = f"23,040 tensors, {what}: time over safetensors'"
        report.at_most(measure, ratio(figures, OURS, "safetensors"), limit)
    _in_turn(report, folder, "wide", "23,040 tensors", rounds)


def lazy(report: Report, folder: Path, rounds: int, gigabytes: float = 10) -> None:
    with treevault.open(folder / "vault") as vault:
        vault.save("table", {"emb": torch.rand(250_000, 512)})
        layers = {f"layers.{n}.weight": torch.rand(2 ** (19 + n % 6)) for n in range(36)}
        vault.save("layers", layers)
        del layers

        fetched, fetch = [], vault.store.fetch
        vault.store.fetch = lambda reads: (
            fetched.extend(span.size for span, _ in reads) or fetch(reads)
        )
        table = vault.load("table", lazy=True)["emb"]
        table[2043:2053]
        report.at_most("ten rows of a 512 MB table: chunks read", sum(fetched) / CHUNK_SIZE, 2, "")
    with distant_store() as (store, link), treevault.open(store.location()) as vault:
        vault.save("table", {"emb": torch.rand(25_000, 512)})  # Its size does not matter here.
        with treevault.open(vault.store.location) as reader:
            table = reader.load("table", lazy=True)["emb"]
            _, in_a_row = link.count(lambda: table[2043:2053])
        report.at_most("ten rows of a table on a bucket: requests in a row", in_a_row, 4, "")
    _in_turn(report, folder, "layers", "36 tensors of 2 to 67 MB", rounds)
    peak = subprocess.check_output(
        [sys.executable, "-c", PEAK_OF_READING_IN_TURN, folder / "vault"]
    )
    report.at_most("every tensor in turn: memory beyond the largest", int(peak) / 1e6, 256, " MB")

    with treevault.open(folder / "vault") as vault:
        tree: dict = {}
        while sum(tensor.nbytes for tensor in tree.values()) < gigabytes * 1e9:  # In little memory.
            tree |= {f"layers.{len(tree) + n}.weight": torch.rand(2**23) for n in range(10)}
            tree = vault.load(vault.save("large", tree), lazy=True)
        before = _bytes_under(folder)

    def rename(vault: treevault.Vault) -> None:
        vault.save("renamed", vault.load("large", lazy=True, rename={"layers.": "blocks."}))

    what = f"renaming every key of {gigabytes:g} GB"
    report.at_most(f"{what}: time", _opened(folder, rename), 1, " s")
    report.at_most(f"{what}: stored", (_bytes_under(folder) - before) / 1e6, 1, " MB")


def _in_turn(report: Report, folder: Path, run: str, what: str, rounds: int) -> None:
    """Both keep all tensors, so that both pay for new memory."""
    ways = {
        "in turn": lambda vault: [lazy[...] for lazy in vault.load(run, lazy=True).values()],
        "whole": lambda vault: vault.load(run),
    }
    figures = interleaved(
        {name: partial(_opened, folder, way) for name, way in ways.items()}, rounds
    )
    report.add("A lazy tree", what, figures)
    report.at_most(f"{what} in turn: time over a whole load", ratio(figures, *ways), 1.2)


def _opened(folder: Path, work) -> float:
    with treevault.open(folder / "vault") as vault:
        return seconds(partial(work, vault))


def _bytes_under(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
