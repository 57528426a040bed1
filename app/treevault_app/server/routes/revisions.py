"""A checkpoint as a Hub client sees it: a folder of files under a commit hash.

The hash is the step in 16 hex digits, then 24 of a hash of every file's name and digest. So any
replica can resolve a commit hash, and a commit hash always means the same bytes.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from treevault.exchange.folder import folder_of
from treevault.formats.virtual_file import VirtualFile
from treevault.transfer.reader import Reader
from treevault_app.server.http.errors import Problem
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.errors import InvalidInput, NotFound, TreevaultError
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import LATEST, Ref, check_run, make_ref
from treevault_schemas.store import Store

MAIN = "main"
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
"""Clients cache such a revision for ever, so it is never looked up as a tag, which could move."""


@dataclass(frozen=True)
class Revision:
    checkpoint: Checkpoint
    commit: str
    files: dict[str, VirtualFile]

    def missing(self, name: str) -> Problem:
        detail = f"{self.checkpoint.ref} has no {name!r:.200}"
        return hub_problem("EntryNotFound", 404, "path_not_found", detail, self.commit)


@contextmanager
def open_revision(store: Store, run: str, revision: str) -> Iterator[Revision]:
    """Find a tag, a step, `main` or a commit hash. Its files can be read within the block."""
    pinned = _COMMIT.fullmatch(revision)
    with ExitStack() as exits:
        try:
            at = str(int(revision[:16], 16)) if pinned else LATEST if revision == MAIN else revision
            reader = exits.enter_context(Reader(store, make_ref(run, at)))
            files = folder_of(reader)
            listing = "".join(f"{name}\0{file.digest}" for name, file in files.items())
            commit = f"{reader.checkpoint.step:016x}{hash_of(listing.encode())[:24]}"
            if pinned and commit != revision:
                raise NotFound(f"{reader.checkpoint.ref} no longer has the files of {revision}")
        except TreevaultError as error:
            if isinstance(error, NotFound | InvalidInput):
                find_run(store, run)
            elif pinned:
                raise
            # After any other error, and after any 5xx, clients quietly go on with the weights
            # that the tag stood for when they last asked.
            status = error.status if error.status < 500 else 424
            raise hub_problem("RevisionNotFound", status, error.code, str(error)) from None
        yield Revision(reader.checkpoint, commit, files)


def find_run(store: Store, run: str) -> Checkpoint:
    """Find the run's latest checkpoint, or tell the client that there is no such repository."""
    try:
        return store.checkpoint(Ref(check_run(run)))
    except (NotFound, InvalidInput) as error:
        raise hub_problem("RepoNotFound", 404, "not_found", str(error)) from None


def hub_problem(kind: str, status: int, code: str, detail: str, commit: str = "") -> Problem:
    """Make a problem with the headers from which huggingface_hub chooses its exception."""
    message = ascii(" ".join(detail.split())[:1000])[1:-1].strip()
    headers = {"x-error-code": kind, "x-error-message": message}
    return Problem(
        status, code, detail, headers=headers | ({"x-repo-commit": commit} if commit else {})
    )
