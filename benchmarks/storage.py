"""What the storage format costs in files, space and time, beside an earlier revision and the peers.

Each trial runs in the process of its revision, and uses only what every revision has.
"""

import random
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

import treevault
from benchmarks import workloads
from benchmarks.contenders import Treevault
from benchmarks.disk import save_trial
from benchmarks.measure import Figure, Report, fresh, interleaved, seconds
from benchmarks.revisions import Revision

OURS = "treevault"
PEERS = "raw file", "torch.save", "safetensors"
TIMES, SPACE = "The storage format: time", "The storage format: files and space"


def storage(
    report: Report, folder: Path, rounds: int, against: str | None = None, share: float = 1
) -> None:
    """`share` is the part of GPT-2's 498 MB to measure with."""
    report.tables.pop(TIMES, None), report.tables.pop(SPACE, None)
    names = {OURS: None} | ({against: against} if against else {})
    with ExitStack() as stack:
        revisions = {
            name: stack.enter_context(closing(Revision(revision, folder / "source")))
            for name, revision in names.items()
        }
        places = {name: folder / str(number) for number, name in enumerate(revisions)}
        size = f"{revisions[OURS].call(_bytes, share) / 1e6:.0f} MB"

        saves = {}
        for label, part in ((size, share), ("10 KB", None)):
            trials = {
                name: partial(revision.call, _save, OURS, places[name], part)
                for name, revision in revisions.items()
            } | {peer: partial(revisions[OURS].call, _save, peer, folder, part) for peer in PEERS}
            saves[label] = interleaved(trials, rounds)
            report.add(TIMES, f"save, {label}", saves[label])
        for peer, limit in (("raw file", 1.1), ("safetensors", 1.15)):
            _judge(report, f"{size} save: time over {peer}", saves[size], OURS, peer, limit)
        _judge(report, "10 KB save: time over torch.save", saves["10 KB"], OURS, "torch.save", 1.5)

        trials = {n: partial(r.call, _save_again, places[n], share) for n, r in revisions.items()}
        again = interleaved(trials, rounds)
        report.add(TIMES, "save again, all changed", again)
        if against:
            _judge(report, f"all changed: time over {against}'s", again, OURS, against, 1.05)

        trials = {}
        for name, revision in revisions.items():
            server = stack.enter_context(revision.server(places[name] / "served"))
            for way, location in (("directory", places[name] / "loaded"), ("HTTP", server.url)):
                revision.call(_fill, location, share)
                trials[name, way] = partial(revision.call, _load, location)
        loads = interleaved(trials, rounds)
        for (name, way), figure in loads.items():
            report.add(TIMES, f"load, {way}", {name: figure})
        measure = "HTTP load: time over the directory's"
        _judge(report, measure, loads, (OURS, "HTTP"), (OURS, "directory"), 2)

        for column, trial, limit, unit in (
            (f"files for {size}", _files, 10 + 498e6 * share // (32 << 20), ""),
            ("stored for an array inserted before 1,000", _inserted, 5, "%"),
            ("disk after gc over the live bytes", _after_gc, 1.25, "x"),
        ):
            found = {
                name: revision.call(trial, places[name] / "space", share)
                for name, revision in revisions.items()
            }
            report.add(SPACE, column, {name: f"{value:.3g}{unit}" for name, value in found.items()})
            report.at_most(column, found[OURS], limit, unit)


def _judge(report: Report, measure: str, times: dict[object, Figure], ours, other, limit) -> None:
    report.at_most(f"{measure}, medians", times[ours].median / times[other].median, limit)
    report.at_most(f"{measure}, best rounds", times[ours].low / times[other].low, limit)


def _bytes(share: float) -> int:
    return workloads.nbytes(workloads.random_weights(share))


def _save(contender: str, folder: Path, share: float | None) -> float:
    state = workloads.many(40) if share is None else workloads.random_weights(share)
    return save_trial(contender, folder, state)


def _save_again(folder: Path, share: float) -> float:
    state = workloads.random_weights(share)
    with treevault.open(fresh(folder / "again")) as vault:
        vault.save("run", state)
        for value in state.values():
            value.neg_()
        return seconds(partial(vault.save, "run", state))


def _fill(location: Path | str, share: float) -> None:
    state = workloads.random_weights(share)
    with treevault.open(location) as vault:
        vault.save("run", state)
        loaded = vault.load("run")
    assert all(torch.equal(loaded[name], value) for name, value in state.items())


def _load(location: Path | str) -> float:
    with closing(Treevault(Path(), {}, str(location))) as contender:
        contender.vault.runs()  # A job connects once, so that is not timed.
        return seconds(contender.load)


def _files(folder: Path, share: float) -> int:
    with treevault.open(fresh(folder)) as vault:
        before = len(_stored(folder))
        vault.save("run", workloads.random_weights(share))
        return len(_stored(folder)) - before


def _inserted(folder: Path, share: float) -> float:
    """Return the percentage of the tree's bytes that the second save adds, with its manifest."""
    state = {f"w{n}": torch.randn(4096) for n in range(1000)}
    with treevault.open(fresh(folder)) as vault:
        vault.save("run", state)
        before = sum(_stored(folder))
        vault.save("run", {"new": torch.randn(4096)} | state)
        return 100 * (sum(_stored(folder)) - before) / workloads.nbytes(state)


def _after_gc(folder: Path, share: float) -> float:
    """Replace a third of the arrays before each of four saves, and keep only the last save."""
    state, seeded = dict(workloads.random_weights(share)), random.Random(0)
    with treevault.open(fresh(folder)) as vault:
        saved = []
        for _ in range(4):
            for name in seeded.sample(list(state), len(state) // 3):
                state[name] = torch.rand_like(state[name])
            saved.append(vault.save("run", state))
        for checkpoint in saved[:-1]:
            vault.delete(checkpoint.ref)
        vault.gc()
    return sum(512 * path.stat().st_blocks for path in folder.rglob("*")) / workloads.nbytes(state)


def _stored(folder: Path) -> list[int]:
    """List the sizes of the files, without the reserve."""
    files = [path for path in folder.rglob("*") if not path.name.startswith("reserve-")]
    return [path.stat().st_size for path in files if path.is_file()]
