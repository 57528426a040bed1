"""How ranks that each save alone notice that they save to one run, while a lone rank never waits.

The saves to one run and step form a series of numbered claims on the board. The first rank to reach
a number makes that save. A rank that finds the claim taken stores nothing and compares digests.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

from treevault.ranks import choice
from treevault.ranks.board import Job
from treevault.ranks.messages import error_from, error_json
from treevault_schemas.errors import TreeMismatch, Unavailable
from treevault_schemas.tree.scalars import Json

_HASHING = b"?"


class Claim:
    """One save of a rank. After `take` returns None, call `compare` and then `end`."""

    def __init__(self, job: Job, series: str, name: str, timeout: float) -> None:
        self._job, self._board, self._timeout = job, job.board, timeout
        self._series, self._name, self._key = series, name, ""

    def take(self, digest: Callable[[], str]) -> Json:
        """Claim this save and return None, or return the result of another rank's equal save."""
        job, refusal = self._job, None
        for number in count(job.next_claims[self._series]):
            self._key = f"claim/{self._series}/{number}"
            if refusal is None:
                job.next_claims[self._series] = number + 1
                text = mine = self._entry()
                with suppress(Unavailable):  # The last save of a job that is dying must succeed.
                    text = self._board.put_new(self._key, mine)
                if text == mine:
                    return None
            else:
                # The other rank may have made that save alone, and be about to make this one too.
                deadline = time.monotonic() + min(choice.GRACE_SECONDS, self._timeout / 2)
                if not (
                    text := job.poll(lambda: self._board.get(self._key) or None, deadline) or b""
                ):
                    break
            if self._is_stale(found := json.loads(text)):
                continue
            ended = found if "ended" in found else self._join(found["rank"], digest)
            if "result" in ended and ended["digest"] == digest():
                job.next_claims[self._series] = number + 1
                return ended["result"]
            refusal = refusal or self._refusal(ended)
            if ended is not found:
                break
        assert refusal
        raise refusal

    def compare(self, digest: Callable[[], str]) -> None:
        """Before the commit, refuse it if a rank has joined with other content."""
        digests, deadline = {}, time.monotonic() + self._timeout
        with suppress(Unavailable):
            for rank in range(self._job.size) if self._board.get(f"{self._key}/joined") else ():
                digests[rank] = self._job.poll(partial(self._digest_of, rank), deadline)
        for rank, theirs in digests.items():
            if theirs and theirs != digest():
                raise self._mismatch(self._job.rank, rank, "nothing was saved")

    def end(self, outcome: Json | BaseException, digest: str = "") -> None:
        """Tell the ranks that have joined, or will, the result or the error of the save."""
        failed = isinstance(outcome, BaseException)
        fields = {"error": error_json(outcome)} if failed else {"result": outcome, "digest": digest}
        with suppress(Unavailable):
            self._board.put(self._key, self._entry(ended=True, **fields))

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
        except BaseException:
            self._board.delete(own)
            raise
        if entry := self._job.poll(ended, time.monotonic() + self._timeout):
            return entry
        cause = f"rank {rank} is saving to {self._name} too, and took over {self._timeout:g} s"
        return {"error": error_json(Unavailable(cause))}

    def _digest_of(self, rank: int) -> str | None:
        posted = self._board.get(f"{self._key}/{rank}")
        return None if posted == _HASHING else posted.decode()

    def _entry(self, **fields: Json) -> bytes:
        job = self._job
        return json.dumps(
            {"rank": job.rank, "life": job.life, "at": time.time(), **fields}
        ).encode()

    def _is_stale(self, entry: Json) -> bool:
        """Tell whether the claim is too old to be this save's, or from before a restart."""
        life = self._board.get(f"life/{entry['rank']}").decode()
        return bool(time.time() - entry["at"] > self._timeout or life != entry["life"])

    def _refusal(self, ended: Json) -> Exception:
        if "error" in ended:
            return error_from(ended["error"])
        outcome = f"step {ended['result']['step']} holds only rank {ended['rank']}'s tree"
        return self._mismatch(ended["rank"], self._job.rank, outcome)

    def _mismatch(self, first: int, second: int, outcome: str) -> TreeMismatch:
        return TreeMismatch(
            f"ranks {first} and {second} each saved another tree to {self._name}, and {outcome}. "
            "If the ranks hold parts of one model, pass process_group= on every rank. Otherwise "
            "wrap what differs in treevault.PerRank, or save from one rank only"
        )
