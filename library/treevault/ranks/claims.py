"""How ranks that each save alone notice that they save to one run, while a lone rank never waits.

The saves to one run and step form a series of numbered claims on the board. The first rank to reach
a number makes that save. A rank that finds the claim taken stores nothing and compares digests.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count

from treevault.ranks import choice
from treevault.ranks.board import Job
from treevault.ranks.messages import error_from, error_json
from treevault_schemas.errors import TreeMismatch, Unavailable
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.tree.scalars import Json

_HASHING = b"?"
_EARLY_SAVES = 3
"""A rank that has made this many saves to a run, and met no other rank, is its only writer."""


class Claim:
    """One save of a rank. After `take` returns None, call `compare` and then `end`."""

    def __init__(self, job: Job, run: str, commit: Commit, timeout: float) -> None:
        """`run` is a key for the commit's run in its repository."""
        self._job, self._board, self._timeout = job, job.board, timeout
        self._run, self._series, self._key = run, f"{run}/{commit.step}", ""
        self._name = commit.run if commit.step is None else f"{commit.run}@{commit.step}"
        self._compared = 0

    def take(self, digest: Callable[[], str], undo: Callable[[Json], str]) -> Json:
        """Claim this save and return None, or return the result of another rank's equal save.

        `undo` gets the result of another rank's different save, and says what became of that save.
        """
        other = None
        with suppress(Unavailable):  # The last save of a job that has lost its board must succeed.
            for other in self._other_saves(digest):
                if "result" in other and other["digest"] == digest():
                    self._job.next_claims[self._series] = other["number"] + 1
                    return other["result"]
        if other is None:
            return None
        if "error" in other:
            raise error_from(other["error"])
        raise self._mismatch(other["rank"], self._job.rank, undo(other["result"]))

    def compare(self, digest: Callable[[], str]) -> None:
        """Before the commit, refuse it if a rank has joined with other content."""
        deadline = time.monotonic() + self._timeout
        for rank in self._joined():
            theirs = None
            with suppress(Unavailable):
                theirs = self._job.poll(partial(self._digest_of, rank), deadline)
            if theirs and theirs != digest():
                raise self._mismatch(self._job.rank, rank, "nothing was saved")
            self._compared += bool(theirs)

    def may_be_disputed(self) -> bool:
        """Tell whether a rank may yet come with another tree. Call this once, after `compare`."""
        self._job.lone_saves[self._run] += 1
        is_shared = False
        with suppress(Unavailable):
            is_shared = bool(self._board.get(f"shared/{self._run}"))
        is_early = self._job.lone_saves[self._run] <= _EARLY_SAVES
        return (is_shared or is_early) and self._compared < self._job.size - 1

    def end(self, outcome: Json | BaseException, digest: str = "") -> None:
        """Tell the ranks that have joined, or will, the result or the error of the save."""
        failed = isinstance(outcome, BaseException)
        fields = {"error": error_json(outcome)} if failed else {"result": outcome, "digest": digest}
        with suppress(Unavailable):
            self._board.put(self._key, self._entry(ended=True, **fields))
            # The board may live in this process, which may exit next. So the others leave first.
            self._job.poll(lambda: not self._joined() or None, self._briefly())

    def _other_saves(self, digest: Callable[[], str]) -> Iterator[Json]:
        """Yield the ended claims that may be this save. Ends early if this rank gets the claim."""
        job, board, is_next = self._job, self._board, True
        for number in count(job.next_claims[self._series]):
            self._key = f"claim/{self._series}/{number}"
            if is_next:
                job.next_claims[self._series] = number + 1
                if (text := board.put_new(self._key, mine := self._entry())) == mine:
                    return
            # The other rank may have made its last save alone, and be about to make this one too.
            elif not (
                text := job.poll(lambda: board.get(self._key) or None, self._briefly()) or b""
            ):
                return
            if self._is_stale(found := json.loads(text)):
                continue
            board.put(f"shared/{self._run}", b"yes")
            is_next, is_running = False, "ended" not in found
            yield (self._join(found["rank"], digest) if is_running else found) | {"number": number}
            if is_running:
                return

    def _join(self, rank: int, digest: Callable[[], str]) -> Json:
        """Show this rank's digest to the rank that has the claim, and wait until its save ends."""

        def ended() -> Json:
            entry = json.loads(self._board.get(self._key))
            return entry if "ended" in entry else None

        own = f"{self._key}/{self._job.rank}"
        self._board.put(own, _HASHING)
        self._board.put(f"{self._key}/joined", b"yes")
        try:
            self._board.put(own, digest().encode())
            entry = self._job.poll(ended, time.monotonic() + self._timeout)
        finally:
            with suppress(Unavailable):
                self._board.delete(own)
        cause = f"rank {rank} is saving to {self._name} too, and took over {self._timeout:g} s"
        return entry or {"error": error_json(Unavailable(cause))}

    def _joined(self) -> list[int]:
        """List the ranks that wait for this claim. A lone rank asks the board only once."""
        with suppress(Unavailable):
            ranks = range(self._job.size) if self._board.get(f"{self._key}/joined") else ()
            return [rank for rank in ranks if self._board.get(f"{self._key}/{rank}")]
        return []

    def _briefly(self) -> float:
        return time.monotonic() + min(choice.GRACE_SECONDS, self._timeout / 2)

    def _digest_of(self, rank: int) -> str | None:
        posted = self._board.get(f"{self._key}/{rank}")
        return None if posted == _HASHING else posted.decode()

    def _entry(self, **fields: Json) -> bytes:
        job = self._job
        return json.dumps(
            {"rank": job.rank, "life": job.life, "at": time.time(), **fields}
        ).encode()

    def _is_stale(self, entry: Json) -> bool:
        """Tell whether the claim is this rank's own, too old, or from before a restart."""
        if entry["rank"] == self._job.rank or time.time() - entry["at"] > self._timeout:
            return True
        return bool(self._board.get(f"life/{entry['rank']}").decode() != entry["life"])

    def _mismatch(self, first: int, second: int, outcome: str) -> TreeMismatch:
        return TreeMismatch(
            f"ranks {first} and {second} each saved another tree to {self._name}, and {outcome}. "
            "If the ranks hold parts of one model, or buffers such as BatchNorm's, pass "
            "process_group= on every rank. Otherwise wrap what differs in treevault.PerRank, or "
            "save from one rank only"
        )
