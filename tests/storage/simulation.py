"""Several clients on one store in memory, of which exactly one runs at a time.

A client can be stopped before any call to its backend. A schedule says who runs for how many calls,
and what happens then: a failed call, a lost reply, a kill, or time passing until every hold has
expired. The same seed always gives the same run.
"""

import os
import random
import threading
import uuid
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from treevault_schemas.errors import Unavailable
from treevault_schemas.store import HOLD_SECONDS
from treevault_storage import clock, repository
from treevault_storage.backends import Stat, parallel
from treevault_storage.log import snapshots
from treevault_storage.maintenance import scheduler
from treevault_storage.packs import manifests, reader

FAULTS = ("fail", "lose reply", "kill", "expire")
_CACHES = [(snapshots, "_pieces"), (reader, "_indexes"), (manifests, "_chunks")]


class Killed(BaseException):
    pass


class Store:
    def __init__(self, remote, dice):
        self.remote, self.dice = remote, dice
        self.files = {}
        self.time = 1_900_000_000 * clock.SECOND
        self.expiries = 0

    def write(self, key, data):
        self.time += 1
        self.files[key] = bytes(data), self.time

    def stat(self, key):
        data, time = self.files.get(key, (None, 0))
        return None if data is None else Stat(len(data), str(time), time)

    def expire(self):
        self.time += (HOLD_SECONDS + 1) * clock.SECOND
        self.expiries += 1


class Cache(dict):
    def put(self, key, value):
        self[key] = value
        return value


class Client:
    """A backend, and the thread of the process that uses it."""

    location = "simulated"

    def __init__(self, store):
        self.store, self.remote = store, store.remote
        self.calls = self.faults = 0
        self.stop_at = self.fault = self.error = None
        self.done = self.dead = False
        self._caches = [Cache() for _ in _CACHES]
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._use_caches()
        self.repository = repository.Repository(self)

    def start(self, program):
        def run():
            self._go.acquire()
            try:
                program(self)
            except Killed:
                pass
            except BaseException as error:
                self.error = error
            self.done = True
            self._stopped.release()

        self.calls = 0
        threading.Thread(target=run, daemon=True).start()

    def run(self, calls=None):
        """Let the client make this many calls, or run to its end."""
        if not self.done:
            self.stop_at = None if calls is None else self.calls + calls
            self._use_caches()
            self._go.release()
            self._stopped.acquire()

    def _use_caches(self):
        for (module, name), cache in zip(_CACHES, self._caches, strict=True):
            setattr(module, name, cache)

    def _call(self, effect, lost=Unavailable):
        while self.calls == self.stop_at:
            self._stopped.release()
            self._go.acquire()
        self.calls += 1
        fault, self.fault = self.fault, None
        self.dead |= fault == "kill"
        if self.dead:
            raise Killed
        self.faults += bool(fault)
        result = None if fault == "fail" else effect()
        if fault == "fail" or (fault and lost is Unavailable):
            raise Unavailable("the store does not answer")
        return lost if fault else result

    def add(self, key, data):
        def add():
            return key not in self.store.files and not self.store.write(key, data)

        # A backend sends the request again, and is then told that the name is taken.
        return self._call(add, lost=False)

    def create(self, key):
        parts = []

        def write(data):
            parts.append(bytes(data))
            if not self.remote:  # A directory shows a file while it is written.
                self._call(lambda: self.store.write(key, b"".join(parts)))

        def finish():
            if self.remote:
                self._call(lambda: self.store.write(key, b"".join(parts)))
            return self.store.stat(key) or Stat(sum(map(len, parts)), "removed")

        def abort():
            if not (self.dead or self.remote):
                self.store.files.pop(key, None)

        return SimpleNamespace(allocate=lambda size: None, write=write, finish=finish, abort=abort)

    def touch(self, key):
        self._call(lambda: self.store.write(key, b""))

    def get(self, key):
        return self._call(lambda: self.store.files.get(key, (None,))[0])

    def read_into(self, key, offset, into):
        if (data := self.get(key)) is None:
            return None
        found = data[offset : offset + len(into)]
        into[: len(found)] = found
        return len(found)

    def stat(self, key):
        return self._call(lambda: self.store.stat(key))

    def keys(self, folder, after=""):
        """A listing takes time, and may or may not have the files that come and go meanwhile."""

        def names():
            return {k for k in self.store.files if k.startswith(f"{folder}/") and k > after}

        first, last = self._call(names), self._call(names)
        unsure = [key for key in sorted(first ^ last) if self.store.dice.random() < 0.5]
        return sorted(first & last) + unsure

    def listing(self, folder):
        return {key: stat for key in self.keys(folder) if (stat := self.store.stat(key))}

    def remove(self, keys):
        for key in sorted(keys, key=lambda _: self.store.dice.random()):
            self._call(lambda: self.store.files.pop(key, None))  # noqa: B023

    def sync(self, folder):
        pass

    reserve = free_reserve = sync

    def make_root(self):
        pass


@contextmanager
def simulated(seed, remote):
    """Give a store, with this process's clock and random ids bound to it."""
    store = Store(remote, dice := random.Random(seed))
    names = random.Random(f"names {seed}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=names.getrandbits(128)))
        patch.setattr(os, "urandom", names.randbytes)
        patch.setattr(clock, "time", SimpleNamespace(time_ns=lambda: store.time * 1000))
        patch.setattr(parallel, "_THREADS", 1)
        patch.setattr(scheduler, "sweep_soon", lambda *args, **options: None)
        patch.setattr(snapshots, "PIECE_BYTES", 2000)
        patch.setattr(repository, "open_backend", lambda backend, timeout: backend)
        for module, name in _CACHES:
            patch.setattr(module, name, Cache())
        yield store, dice


def play(store, clients, schedule):
    """Follow the (client, calls, fault) turns, and then let each client finish."""
    seen = Counter()
    for number, calls, fault in schedule:
        client = clients[number]
        client.run(calls)
        if fault and not client.done:
            seen[fault] += 1
            if fault == "expire":
                store.expire()
            else:
                client.fault = fault
    for client in clients:
        client.run()
    for client in clients:
        if client.error:
            raise client.error
    return seen
