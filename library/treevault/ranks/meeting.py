"""How the ranks of a job find each other for one save, and talk during it.

Rank 0 posts a new id as the call, and all that follows is under that id. So nothing that a failed
save, or an earlier start of the job, left on the board gets into a later save.
"""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import TypeVar

from treevault.ranks.board import Job
from treevault.ranks.choice import choose, forget_choices, notice
from treevault.ranks.group import PLAIN, AsJson
from treevault_schemas.errors import BY_CODE, TreevaultError, Unavailable
from treevault_schemas.tree.scalars import Json

T = TypeVar("T")
U = TypeVar("U")

_CALL = "call"


class Ranks:
    """A Group of several processes, for one save or load."""

    def __init__(self, job: Job, timeout: float) -> None:
        self.job, self.rank, self.size = job, job.rank, job.size
        self._timeout = timeout
        self._queued = False
        self._id, self._round = "", 0

    def choose(self, run: str, load: str, mine: Json, source: str) -> Json:
        return choose(self.job, run, load, mine, source, self._timeout)

    def notice(
        self, name: str, make: Callable[[], Json], use: Callable[[Json], T | None]
    ) -> T | None:
        return notice(self.job, name, make, use)

    def queue(self) -> None:
        if not self._queued:
            self._queued = self.job.saving.acquire()

    @contextmanager
    def meet(self, run: str, step: int | None) -> Iterator[str]:
        self.queue()
        try:
            self._find_others(run, step)
            try:
                yield self._id
            except Exception:
                self._leave()
                raise
            self._leave()
        except (KeyboardInterrupt, SystemExit):
            self._give_up(f"rank {self.rank} was interrupted during the save")
            raise
        finally:
            self._queued = False
            self.job.saving.release()

    def exchange(
        self,
        mine: Callable[[], T],
        decide: Callable[[Iterator[T]], U],
        sent: AsJson[T],
        decided: AsJson[U],
    ) -> U:
        own = _Outcome(mine, f"on rank {self.rank}, ")
        messages = self._gather(own.message(sent) if self.rank else b"", self._deadline())
        if self.rank:
            # Rank 0 may wait for a slower rank first, and then needs time of its own.
            answer = self._broadcast(b"", self._deadline() + self._timeout)
            own.raise_if_foreign()
            return _opened(answer, decided)
        others = (_opened(message, sent) for message in messages)
        decision = _Outcome(lambda: decide(chain([own.result()], others)), "")
        self._broadcast(decision.message(decided), 0)
        own.raise_if_foreign()
        return decision.result()  # type: ignore[no-any-return]

    def deal(
        self, mine: Callable[[], Json], decide: Callable[[Iterator[Json]], list[Json]]
    ) -> Json:
        hands: list[Json] = []

        def hand_out(results: Iterator[Json]) -> None:
            hands.extend(decide(results))
            for rank, hand in enumerate(hands[1:], 1):
                self.job.send(self._key(f"for/{rank}"), json.dumps(hand).encode())

        self.exchange(mine, hand_out, PLAIN, PLAIN)
        if self.rank == 0:
            return hands[0]
        return json.loads(self.job.receive(self._key(f"for/{self.rank}"), remove=True) or b"")

    def _find_others(self, run: str, step: int | None) -> None:
        """Wait until all ranks are at one save: they have begun as many, or name the same step."""
        self.job.saves += 1
        mine, deadline = [self.job.saves, run, step], self._deadline()
        while True:
            self._id, self._round = "", 0
            same, furthest, highest = (
                self._answer_call(mine, deadline) if self.rank else self._call(mine, deadline)
            )
            if same:
                self.job.saves = furthest
                return
            if highest is not None:
                if step < highest:
                    raise Unavailable(
                        f"a rank skipped the save of step {step}, and is at step {highest} now"
                    )
            elif self.job.saves < furthest:
                raise Unavailable(
                    f"rank {self.rank} came to this save after the other ranks had given it up; "
                    "if it skipped a save that they made, pass step= so that they meet again"
                )

    def _call(self, mine: Json, deadline: float) -> Json:
        self._id = uuid.uuid4().hex
        self.job.board.put(_CALL, self._id.encode())
        try:
            saves = [mine, *map(json.loads, self._gather(b"", deadline))]
        finally:
            self.job.board.put(_CALL, b"")
        verdict = self._judge(saves)
        forget_choices(self.job, mine[1], self._id)
        self._broadcast(json.dumps(verdict).encode(), 0)
        return verdict

    def _judge(self, saves: list[Json]) -> Json:
        """Return whether these are one save, the highest count, and the step to wait at, if any."""
        counts, runs, steps = (set(column) for column in zip(*saves, strict=True))
        agreed = len(runs) == len(steps) == 1
        # The first disagreement is reported on all ranks. A second means that some skipped a save
        # in which the others were waiting, and would stay one save ahead for ever.
        again, self.job.out_of_step = self.job.out_of_step, not agreed
        if again and None not in steps and len(steps) > 1:
            return [False, max(counts), max(steps)]
        return [len(counts) == 1 or (agreed and None not in steps), max(counts), None]

    def _answer_call(self, mine: Json, deadline: float) -> Json:
        def look() -> bytes | None:
            # A call may be left from a rank 0 that was killed, so keep an eye out for a newer one.
            call = self.job.board.get(_CALL).decode()
            if self._id and (verdict := self._look(self._key("answer"))):
                return verdict
            if call and call != self._id and not self.job.board.get(f"{call}/failed"):
                self._id, self._round = call, 0
                self._gather(json.dumps(mine).encode(), 0)
            return None

        verdict = self.job.poll(look, deadline)
        if verdict is None:
            raise self._absent("not all ranks came" if self._id else "rank 0 did not come")
        return json.loads(verdict)

    def _leave(self) -> None:
        """Leave the save. The store may live in rank 0's process, which therefore leaves last."""
        with suppress(Unavailable):  # The outcome of the save is settled.
            self._gather(b"", self._deadline())

    def _gather(self, message: bytes, deadline: float) -> list[bytes]:
        """Begin a round. On rank 0, this gives the other ranks' messages in order."""
        last_answer = self._key("answer")
        self._round += 1
        if self.rank:
            self.job.send(self._key(self.rank), message)
            return []
        messages = []
        for rank in range(1, self.size):
            found = self.job.poll(partial(self._look, self._key(rank), remove=True), deadline)
            if found is None:
                away = [r for r in range(rank, self.size) if not self.job.board.get(self._key(r))]
                raise self._absent(f"nothing came from rank {', '.join(map(str, away)):.200}")
            messages.append(found)
        self.job.receive(last_answer, remove=True)  # Every rank has read it by now.
        return messages

    def _broadcast(self, message: bytes, deadline: float) -> bytes:
        """End a round with rank 0's message."""
        if self.rank == 0:
            self.job.send(self._key("answer"), message)
            return message
        answer = self.job.poll(partial(self._look, self._key("answer")), deadline)
        if answer is None:
            raise self._absent("no answer came from rank 0")
        return answer

    def _look(self, key: str, *, remove: bool = False) -> bytes | None:
        message = self.job.receive(key, remove=remove)
        if message is None and (reason := self.job.board.get(f"{self._id}/failed")):
            raise Unavailable(reason.decode())
        return message

    def _key(self, name: str | int) -> str:
        return f"{self._id}/{self._round}/{name}"

    def _deadline(self) -> float:
        return time.monotonic() + self._timeout

    def _absent(self, detail: str) -> Unavailable:
        reason = (
            f"a rank died or did not join the save within {self._timeout:g} s ({detail}); "
            "every rank has to save a tree that has sharded or per-rank leaves"
        )
        self._give_up(reason)
        if self.rank == 0:  # The others are to read the reason before the store goes with rank 0.
            time.sleep(min(2, self._timeout / 10))
        return Unavailable(reason)

    def _give_up(self, reason: str) -> None:
        if self._id:
            with suppress(Unavailable):  # Then the others cannot reach the store either.
                self.job.board.put(f"{self._id}/failed", reason.encode())


class _Outcome:
    """The value or the error that some work gave, kept until the other ranks have heard of it."""

    def __init__(self, work: Callable[[], object], place: str) -> None:
        self._place = place
        self._value: Json = None
        self._error: Exception | None = None
        try:
            self._value = work()
        except Exception as error:
            self._error = error

    def result(self) -> Json:
        if self._error is None:
            return self._value
        if not self._place:
            raise self._error
        raise _error_from(self._failure()) from self._error

    def message(self, as_json: AsJson[T]) -> bytes:
        data = self._failure() if self._error else {"value": as_json.encode(self._value)}
        return json.dumps(data, separators=(",", ":")).encode()

    def raise_if_foreign(self) -> None:
        """Raise an error that is not treevault's own as it was, on the rank where it arose."""
        if self._error and not isinstance(self._error, TreevaultError):
            raise self._error

    def _failure(self) -> Json:
        error = self._error
        if not isinstance(error, TreevaultError):
            error = TreevaultError(repr(error))
        return {"code": error.code, "message": f"{self._place}{error}", "path": error.path}


def _opened(message: bytes, as_json: AsJson[T]) -> T:
    data = json.loads(message)
    if "value" not in data:
        raise _error_from(data)
    return as_json.decode(data["value"])


def _error_from(failure: Json) -> TreevaultError:
    return BY_CODE.get(failure["code"], TreevaultError)(failure["message"], path=failure["path"])
