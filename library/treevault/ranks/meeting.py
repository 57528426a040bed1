"""How the ranks of a group find each other for one save or load, and talk during it.

Rank 0 posts a new id for each meeting, and every message goes under that id. So nothing that a
failed meeting, or an earlier start of the job, left on the board gets into a later meeting.
"""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal, TypeVar

from treevault.ranks.board import Job
from treevault.ranks.choice import forget_choices
from treevault.ranks.messages import PLAIN, AsJson, error_from, error_json
from treevault_schemas.errors import TreeMismatch, TreevaultError, Unavailable
from treevault_schemas.tree.scalars import Json

T = TypeVar("T")
U = TypeVar("U")


class Ranks:
    """The ranks of one save or load, which wait `timeout` seconds for each other."""

    def __init__(self, job: Job, timeout: float, purpose: Literal["save", "load"] = "save") -> None:
        self.job, self.rank, self.size = job, job.rank, job.size
        self.timeout, self._purpose = timeout, purpose
        self._has_turn = self._has_failed = False
        self._arrival: _Outcome | None = None
        self._id, self._round = "", 0

    def queue(self, run: str, step: int | None) -> None:
        """Keep this save's place in the program's order, for another thread that will `meet`."""
        self._take_turn()
        if step is None:
            # Only its place in the program identifies such a save. If this rank trained on before
            # the others came, a rank that skipped the call would join it with a later step's state.
            try:
                self._arrival = _Outcome(partial(self._find_others, run, step), "")
            except BaseException:
                self._interrupted()
                self._end_turn()
                raise

    @contextmanager
    def meet(self, run: str, step: int | None) -> Iterator[str]:
        """Wait until every rank has come to this call, and give them all the same new id."""
        self._take_turn()
        try:
            verdict = self._arrival.result() if self._arrival else self._find_others(run, step)
            try:
                if verdict:
                    raise error_from(verdict)
                yield self._id
            except Exception:
                self._leave()
                raise
            self._leave()
        except (KeyboardInterrupt, SystemExit):
            self._interrupted()
            raise
        finally:
            self._end_turn()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Within `meet`, raise on all ranks an error that one rank meets between exchanges."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                self.exchange(partial(_raise, error), list, PLAIN, PLAIN)
            raise
        self.exchange(lambda: None, lambda _: None, PLAIN, PLAIN)

    def exchange(
        self,
        mine: Callable[[], T],
        decide: Callable[[Iterator[T]], U],
        sent: AsJson[T],
        decided: AsJson[U],
    ) -> U:
        """Run `mine` on every rank, and return what rank 0 decides from the results.

        An error on one rank is raised on all. A rank that stays away gives Unavailable.
        """
        own = _Outcome(mine, f"on rank {self.rank}, ")
        self._has_failed = True  # Every way out but the last line raises on all ranks.
        messages = self._gather(own.message(sent) if self.rank else b"", self._deadline())
        if self.rank:
            # Rank 0 may wait for a slower rank first, and then needs time of its own.
            answer = self._broadcast(b"", self._deadline() + self.timeout)
            own.raise_if_foreign()
            result = _opened(answer, decided)
        else:
            # All reports are opened first: a rank's failure counts even if `decide` ignores it.
            decision = _Outcome(
                lambda: decide(iter([own.result(), *(_opened(m, sent) for m in messages)])), ""
            )
            self._broadcast(decision.message(decided), 0)
            own.raise_if_foreign()
            result = decision.result()
        self._has_failed = False
        return result

    def deal(
        self, mine: Callable[[], Json], decide: Callable[[Iterator[Json]], list[Json]]
    ) -> Json:
        """Do an exchange in which rank 0 decides something for each rank, which gets only that."""
        hands: list[Json] = []

        def hand_out(results: Iterator[Json]) -> None:
            hands.extend(decide(results))
            for rank, hand in enumerate(hands[1:], 1):
                self.job.send(self._key(f"for/{rank}"), json.dumps(hand).encode())

        self.exchange(mine, hand_out, PLAIN, PLAIN)
        if self.rank == 0:
            return hands[0]
        return json.loads(self.job.receive(self._key(f"for/{self.rank}"), remove=True) or b"")

    def _take_turn(self) -> None:
        self._has_turn = self._has_turn or self.job.turns[self._purpose].acquire()

    def _end_turn(self) -> None:
        self._has_turn, self._arrival = False, None
        self.job.turns[self._purpose].release()

    def _interrupted(self) -> None:
        self._give_up(f"rank {self.rank} was interrupted during the {self._purpose}")

    def _find_others(self, run: str, step: int | None) -> Json:
        """Wait until all ranks are at one call. Returns the error that all must raise, if any."""
        is_save, deadline = self._purpose == "save", self._deadline()
        mine = [is_save and self.job.out_of_step, run, step]
        self.job.out_of_step |= is_save  # This stays set unless the ranks meet and agree.
        while True:
            self._id, self._round = "", 0
            verdict = self._answer_call(mine, deadline) if self.rank else self._call(mine, deadline)
            if type(verdict) is not int:
                if is_save and not verdict:
                    self.job.out_of_step = False
                return verdict
            if step is not None and step < verdict:
                raise Unavailable(
                    f"a rank skipped the save of step {step}, and is at step {verdict} now"
                )

    def _call(self, mine: Json, deadline: float) -> Json:
        self._id = uuid.uuid4().hex
        self.job.board.put(self._purpose, self._id.encode())
        try:
            calls = [mine, *map(json.loads, self._gather(b"", deadline))]
        finally:
            self.job.board.put(self._purpose, b"")
        if self._purpose == "save":
            forget_choices(self.job, mine[1], self._id)
        verdict = _judge(calls, "run" if self._purpose == "save" else "ref")
        self._broadcast(json.dumps(verdict).encode(), 0)
        return verdict

    def _answer_call(self, mine: Json, deadline: float) -> Json:
        def look() -> bytes | None:
            # A call may be left from a rank 0 that was killed, so keep an eye out for a newer one.
            call = self.job.board.get(self._purpose).decode()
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
        """Leave the meeting. The board may live in rank 0's process, so rank 0 leaves last."""
        with suppress(Unavailable):  # The outcome is settled already.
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
        return time.monotonic() + self.timeout

    def _absent(self, detail: str) -> Unavailable:
        reason = (
            f"a rank died or did not join the {self._purpose} within {self.timeout:g} s "
            f"({detail}); every rank of process_group has to make the call, and without "
            "process_group=, every rank of the job has to save a sharded or per-rank tree"
        )
        self._give_up(reason)
        if self.rank == 0:  # The others are to read the reason before the store goes with rank 0.
            time.sleep(min(2, self.timeout / 10))
        return Unavailable(reason)

    def _give_up(self, reason: str) -> None:
        if self._id:
            with suppress(Unavailable):  # Then the others cannot reach the store either.
                self.job.board.put(f"{self._id}/failed", reason.encode())


def _judge(calls: list[Json], name: str) -> Json:
    """Return None if the ranks are at one call, or else an error, or the step to wait at."""
    out_of_step, runs, steps = (set(column) for column in zip(*calls, strict=True))
    # The first disagreement is reported on all ranks. After that, ranks at a lower step give their
    # save up, or those that skipped a save would stay one save ahead for ever.
    if any(out_of_step) and len(steps) > 1 and None not in steps:
        return max(steps)
    for column, (what, values) in enumerate([(name, runs), ("step", steps)], 1):
        if len(values) > 1:
            given = [call[column] for call in calls]
            rank = next(rank for rank, value in enumerate(given) if value != given[0])
            found = f"rank 0 has {given[0]!r}, rank {rank} has {given[rank]!r}"
            return error_json(TreeMismatch(f"the ranks disagree on the {what}: {found}"))
    if any(out_of_step) and None in steps:
        cause = "the ranks did not meet at an earlier save, so they may be at different steps now"
        return error_json(Unavailable(f"{cause}; pass step= so that they meet again"))
    return None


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
        raise error_from(error_json(self._error, self._place)) from self._error

    def message(self, as_json: AsJson[T]) -> bytes:
        error = self._error and error_json(self._error, self._place)
        data = error or {"value": as_json.encode(self._value)}
        return json.dumps(data, separators=(",", ":")).encode()

    def raise_if_foreign(self) -> None:
        """Raise an error that is not treevault's own as it was, on the rank where it arose."""
        if self._error and not isinstance(self._error, TreevaultError):
            raise self._error


def _raise(error: Exception) -> None:
    raise error


def _opened(message: bytes, as_json: AsJson[T]) -> T:
    data = json.loads(message)
    if "value" not in data:
        raise error_from(data)
    return as_json.decode(data["value"])
