"""The commit protocol and gc, with clients that are paused, failed and killed at any call.

Whatever the schedule:

- an acknowledged change is in the history exactly once, and any other at most once;
- a read has all that was acknowledged before it began, and nothing that is not in the history;
- every listed checkpoint loads, and an acknowledged one is listed unless it was deleted;
- a save or a load fails only if its own call failed or its hold expired;
- after the holds have expired, gc leaves no garbage.
"""

import inspect
import random
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from tests.storage.places import LONG, contents, delete, large, load, new_id, save
from tests.storage.simulation import FAULTS, Client, play, simulated
from treevault_schemas.errors import NotFound, TreevaultError
from treevault_storage.layout import PACKS, REPACKED
from treevault_storage.log import commit, reading
from treevault_storage.maintenance import compaction, gc
from treevault_storage.opened import Opened
from treevault_storage.packs import commit_checks, deduplicate, integrity

CHUNKS = [large(number) for number in range(5)]


def tree_of(*numbers):
    return {str(number): CHUNKS[number] for number in numbers}


class World:
    """What the clients have been promised, and the things that they can do."""

    def __init__(self, store):
        self.store, self.trees, self.saved, self.deleted = store, {}, set(), set()
        self.notes, self.readings = [], []

    @contextmanager
    def excused(self, client):
        before = client.faults, self.store.expiries
        try:
            yield
        except TreevaultError:
            if (client.faults, self.store.expiries) == before:
                raise

    def save(self, client, run, *numbers, inline=False):
        ref = f"{run}@{(step := len(self.trees))}"
        self.trees[ref] = tree_of(*numbers)
        with self.excused(client):
            save(client.repository, run, self.trees[ref], step, inline=inline)
            self.saved.add(ref)

    def load(self, client, run):
        with self.excused(client), suppress(NotFound):
            tree = load(client.repository, run)
            assert tree in [saved for ref, saved in self.trees.items() if ref.startswith(run)]

    def delete(self, client, run):
        with self.excused(client), suppress(NotFound):
            for checkpoint in client.repository.checkpoints(run).items[:1]:
                self.deleted.add(checkpoint.ref)
                delete(client.repository, checkpoint.ref, trash=False)

    def gc(self, client):
        with self.excused(client):
            client.repository.gc()

    def snapshot(self, client):
        with self.excused(client):
            compaction.snapshot(client.repository._log)

    def note(self, client):
        """Append to a list, which shows a change that is lost, repeated or out of order."""
        note = new_id()
        with self.excused(client):
            client.repository.change_settings(lambda s: s.put("n", [*(s.get("n") or []), note]))
            self.notes.append(note)

    def read(self, client):
        acknowledged = set(self.notes)
        with self.excused(client):
            self.readings.append(found := client.repository.setting("n") or [])
            assert acknowledged <= set(found)

    def check(self):
        self.store.expire()
        repository = Client(self.store).repository
        notes = repository.setting("n") or []
        assert set(self.notes) <= set(notes) and len(set(notes)) == len(notes)
        assert all(found == notes[: len(found)] for found in self.readings)
        repository.gc()
        listed = {ref: tree for ref, (tree, _) in contents(repository).items()}
        assert self.saved - self.deleted <= listed.keys()
        assert listed == {ref: self.trees[ref] for ref in listed}
        assert repository.verify().ok
        packs = [
            data for key, (data, _) in self.store.files.items() if key.startswith((PACKS, REPACKED))
        ]
        assert sum(map(len, packs)) == repository._log.refresh().head.stored


def steps(text):
    """Turn `save a 0 1; gc` into a program."""

    def program(world, client):
        for name, *words in map(str.split, filter(None, text.split(";"))):
            arguments = [int(word) if word.isdigit() else word for word in words]
            action = partial(world.save, inline=True) if name == "small" else getattr(world, name)
            action(client, *arguments)

    return program


# Each has what is stored first, the clients' programs, and the order of their turns. In a turn,
# `0` lets client 0 make some calls, `0!` lets it finish, and `0?` is followed by a fault.
SCENARIOS = {
    "lost reply": ("note", ["note; note", "note; snapshot; note"], "0? 1"),
    "stalled writer": ("note", ["note", "note; note; snapshot"], "0 1!"),
    "stalled writer and reader": (
        "note",
        ["note", "note", "read; read", "snapshot"],
        "0 1! 2 3! 0 2!",
    ),
    "two snapshots": (
        "save a 0; save b 1; note; snapshot; note",
        ["snapshot", "save c 2; snapshot; note; snapshot", "note; read"],
        "0 2 1 0? 1",
    ),
    "gc against a load": ("save a 0 1", ["load a", "delete a; gc"], "0 1 0 1!"),
    "gc against reuse": ("save a 0 1; delete a", ["save b 0", "gc"], "1 0 1!"),
    "gc against a small save": ("save a 0 1; delete a", ["small b 0", "gc"], "0 1 0! 1!"),
    "rewrite against a small save": (
        "save a 0 1; save c 1; delete a",
        ["small b 0", "gc"],
        "0 1!",
    ),
    "gc against an expired upload": ("note", ["save a 0", "gc"], "0? 1 0!"),
    "a manifest comes back": (
        "save a 0; delete a",
        ["gc", "small b 0", "load b", "delete b"],
        "0 1! 2 3! 0!",
    ),
    "a pack's mark changes": (
        "save a 0 1; save k 1; delete a",
        ["gc", "save b 1", "delete k; gc"],
        "0 1 2 0! 1!",
    ),
    "two gcs": ("save a 0 1 2; save b 1; delete a", ["gc", "gc", "load b"], "2 0 1 0? 2 1"),
}


def run(seed, first, programs, schedule):
    with simulated(seed, remote=seed % 2 == 0) as (store, _):
        world = World(store)
        steps(first)(world, Client(store))
        clients = [Client(store) for _ in programs]
        for client, program in zip(clients, programs, strict=True):
            client.start(partial(steps(program), world))
        seen = play(store, clients, schedule)
        world.check()
    return seen, [client.calls for client in clients]


def explore(name, seeds):
    first, programs, turns = SCENARIOS[name]
    # Each client's calls when it runs last, and so has the most to do.
    orders = [[(n, None, None) for n in range(len(programs)) if n != last] for last in range(4)]
    most = [max(run(1, first, programs, o)[1][n] for o in orders) for n in range(len(programs))]
    for seed in seeds:
        dice, schedule = random.Random(seed), []
        for turn in turns.split():
            number = int(turn[0])
            calls = None if "!" in turn else dice.randint(0, dice.randint(1, most[number]))
            schedule.append((number, calls, dice.choice(FAULTS) if "?" in turn else None))
        run(seed, first, programs, schedule)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_race_keeps_the_promises(name):
    explore(name, range(3000 if LONG else 12))


ACTIONS = ["save {r} {c} {d}", "small {r} {c}", "load {r}", "delete {r}", "delete {r}", "gc"]
ACTIONS += ["snapshot", "note", "read"]


def random_run(seed):
    dice = random.Random(seed)

    def program():
        return ";".join(
            dice.choice(ACTIONS).format(
                r=dice.choice("ab"), c=dice.randrange(5), d=dice.randrange(5)
            )
            for _ in range(6)
        )

    schedule = [
        (dice.randrange(3), int(dice.expovariate(1 / 8)), dice.choice([*FAULTS, *[None] * 40]))
        for _ in range(60)
    ]
    return run(
        seed, dice.choice(["", "save a 0 1; save b 1 2"]), [program() for _ in range(3)], schedule
    )


def test_any_calls_in_any_order_keep_the_promises():
    seen = sum((random_run(seed)[0] for seed in range(20_000 if LONG else 40)), Counter())
    print(dict(seen))
    assert seen.keys() == set(FAULTS)


def test_a_seed_always_gives_the_same_run():
    assert random_run(3) == random_run(3)


# A function, the safeguard in it, what takes the safeguard's place, and the scenario that notices.
SAFEGUARDS = {
    "a writer checks the boundary": (
        commit.Log._commit,
        ".continues(",
        " and bool(",
        "stalled writer",
    ),
    "a reader checks the boundary": (
        reading.catch_up,
        " and listed.snapshot <= before.snapshot",
        "",
        "stalled writer and reader",
    ),
    "a writer knows its own entry": (
        commit.Log._read_winners,
        " or entry.hash in ours",
        "",
        "lost reply",
    ),
    "a writer asks whether its entry counted": (
        commit.Log._counted,
        "found == entry.hash",
        "False",
        "lost reply",
    ),
    "a snapshot builds on the last": (
        compaction.snapshot,
        ".snapshot.number == base.snapshot.number:\n            records.pieces",
        ":\n            records.pieces",
        "two snapshots",
    ),
    "a load checks after its hold": (
        Opened.keeping,
        "is_in_use(r, manifest.id)",
        "True",
        "gc against a load",
    ),
    "gc spares what is held": (gc.collect, " if id not in held", "", "gc against a load"),
    "gc drops only manifests marked before its listing": (
        gc._drop_manifests,
        " and marked <= since",
        "",
        "a manifest comes back",
    ),
    "gc counts the saves since its mark": (
        gc._shrink_packs,
        "Counts(records).write()",
        "pass",
        "gc against a small save",
    ),
    "a save avoids what gc has marked": (
        deduplicate._staying,
        "pack.kept = mark[1]",
        "pass",
        "gc against reuse",
    ),
    "a commit checks its ranges": (
        commit_checks.CommitChecks.record,
        "not covers(pack.kept, ranges)",
        "False",
        "rewrite against a small save",
    ),
    "a commit refuses abandoned packs": (
        commit_checks.CommitChecks.record,
        " or pack.file in abandoned or records.get_text(DEAD + pack.file)",
        "",
        "gc against an expired upload",
    ),
    "a rewrite checks that it is the first": (
        integrity.rewrite,
        " or current.file != pack.file",
        "",
        "two gcs",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAFEGUARDS)
def test_the_simulation_notices_when_a_safeguard_is_removed(name, monkeypatch):
    function, safeguard, instead, scenario = SAFEGUARDS[name]
    source = "if True:\n" * ("." in function.__qualname__) + inspect.getsource(function)
    assert source.count(safeguard) == 1
    exec(source.replace(safeguard, instead), dict(function.__globals__), found := {})
    monkeypatch.setattr(function, "__code__", found[function.__name__].__code__)
    with pytest.raises((AssertionError, TreevaultError, TypeError)):
        explore(scenario, range(3000))
