"""How ranks that load a ref without `process_group=` get one checkpoint, though nobody waits.

The first rank posts the checkpoint that it found as a choice, and later ranks take that choice.
Choices are numbered. A rank takes the newest choice unless it has taken it before, and otherwise
posts the next. Each rank's last number is on the board, so a restarted job chooses anew.
"""

import json
import time

from treevault.ranks.board import Job
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.errors import Conflict
from treevault_schemas.tree.scalars import Json

GRACE_SECONDS = 3.0
"""How long a rank that would have chosen otherwise waits to see whether the others choose anew."""


def forget_choices(job: Job, run: str, save: str) -> None:
    """Start the run's choices anew. All ranks are at a save, so no earlier load is to come."""
    job.board.put(f"saved/{run}", save.encode())


def choose(job: Job, run: str, load: str, mine: Json, source: str, timeout: float) -> Json:
    """Return the first rank's choice for `load`. It binds the ranks that come within `timeout`.

    `mine` is what this rank would choose, and `source` the repository in which it found that.
    """
    board = job.board
    folder = hash_of(repr((job.size, board.get(f"saved/{run}"), run, load)).encode())[:32]

    def posted(name: str | int) -> Json:
        data = board.get(f"{folder}/{name}")
        return json.loads(data) if data else None

    def recent(post: Json) -> bool:
        return post is not None and time.time() - post["time"] < timeout

    def entry(**fields: Json) -> bytes:
        return json.dumps({"time": time.time(), **fields}).encode()

    def newest() -> int:
        """Find the last choice made in this repository, or else the last of all."""
        number, own = untaken, 0
        while post := posted(number):
            own = number if post["source"] == source and recent(post) else own
            number += 1
        return own or max(untaken, number - 1)

    untaken = (posted(f"taken/{job.rank}") or 0) + 1
    number = newest()
    if (post := posted(number)) and not recent(post):
        number += 1
    elif post and post["choice"] != mine:
        # It may be left from a load that only some ranks made. Then those will post another.
        deadline = time.monotonic() + min(GRACE_SECONDS, timeout / 2)
        job.poll(lambda: newest() != number or None, deadline)
        number = newest()
    offered = entry(choice=mine, source=source)
    chosen = json.loads(board.put_new(f"{folder}/{number}", offered))["choice"]
    if chosen != mine:
        board.put(f"{folder}/{number}/overruled", entry(rank=job.rank, choice=chosen))
    board.put(f"{folder}/taken/{job.rank}", b"%d" % number)

    # A rank that gave way to the choice before this one may have taken it for this very load.
    overruled = posted(f"{number - 1}/overruled")
    if recent(overruled) and overruled["choice"] != chosen:
        rank, deadline = overruled["rank"], time.monotonic() + timeout
        if not job.poll(lambda: (posted(f"taken/{rank}") or 0) >= number or None, deadline):
            raise Conflict(
                f"rank {rank} has loaded an earlier checkpoint of {run} than rank {job.rank} "
                "would now; name the step in the ref"
            )
    return chosen
