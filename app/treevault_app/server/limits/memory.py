"""The one budget for a worker's trees and for the buffers of their bytes.

A request reserves an estimate before it builds anything large, and waits if that does not fit.
Decoded manifests count too. They are shared by their readers, and kept while there is room.
"""

import gc
import threading
import time
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treevault_app.server.limits.allocator import return_free_memory
from treevault_schemas.budget import ACCOUNT, LARGE, temporarily
from treevault_schemas.errors import TooLarge, Unavailable
from treevault_schemas.limits import KiB, MiB
from treevault_schemas.manifest.content import Content
from treevault_schemas.weights import weigh_content
from treevault_storage.packs.manifests import Share

_SMALL = 24 * MiB
"""Only requests that need no more may use the budget's last 16th, so they seldom have to wait."""
_KEPT_MANIFESTS = 64
_SOCKET_BYTES = 64 * KiB
"""A reply of this size is taken by the kernel at once, however slow its reader is."""


class Account:
    """What one request holds. It is made on the event loop's thread, which must never wait."""

    def __init__(self, memory: "Memory") -> None:
        self._memory, self._loop_thread = memory, threading.get_ident()
        self.reserved = self.peak = 0
        self.closed = False
        self.manifest: Content | None = None
        """The last one that it was given, since a request may keep a tree and drop its Content."""

    def reserve(self, nbytes: int, wait: bool = True) -> None:
        if self.closed:  # A task that the request started has outlived it.
            return
        self._memory.take(self, nbytes, wait and threading.get_ident() != self._loop_thread)
        if self.peak < LARGE <= self.reserved:
            return_free_memory()
        self.peak = max(self.peak, self.reserved)

    def release(self, nbytes: int) -> None:
        self.reserved -= nbytes
        self._memory.give_back(nbytes)


class Memory:
    def __init__(self, total: int, patience: float) -> None:
        self._total, self._patience, self.used = total, patience, 0
        self._changed = threading.Condition()  # Its lock is reentrant, as finalizers need.
        self._holders: set[Account] = set()
        self._stuck: set[Account] = set()
        """The accounts that have found too little since memory last came back."""
        self._decoding: set[str] = set()
        self._alive = weakref.WeakValueDictionary[str, Content]()
        self._kept = OrderedDict[str, Content]()
        self._weights: dict[int, int] = {}

    def take(self, account: Account, nbytes: int, wait: bool) -> None:
        with self._changed:
            needed = account.reserved + self._weight_of(account.manifest) + nbytes
            limit = self._total - (self._total // 16 if needed > _SMALL else 0)
            if needed > limit:
                raise self._too_large(needed)
            deadline = time.monotonic() + self._patience
            while self.used + nbytes > limit:
                if self._kept:
                    self._kept.popitem(last=False)
                elif not wait or time.monotonic() > deadline:
                    raise _busy()
                elif self._can_wait(account):
                    self._stuck.add(account)
                    self._changed.wait(deadline - time.monotonic())
                else:
                    gc.collect()  # A manifest that is garbage counts until it is collected.
                    if (needed := self.used + nbytes) > limit:
                        raise _busy() if self._holders - {account} else self._too_large(needed)
            self.used += nbytes
            account.reserved += nbytes
            self._holders.add(account)

    def give_back(self, nbytes: int) -> None:
        with self._changed:
            self.used -= nbytes
            self._stuck.clear()
            self._changed.notify_all()

    @contextmanager
    def account(self) -> Iterator[Account]:
        """Open an account for the block, and for the threads that take over its context."""
        token = ACCOUNT.set(account := Account(self))
        try:
            yield account
        finally:
            ACCOUNT.reset(token)
            account.closed = True
            with self._changed:
                self._stuck.discard(account)
                if account in self._holders:
                    self._holders.remove(account)
                    account.manifest = None
                    account.release(account.reserved)

    def sharing(self) -> Share:
        """Make the `share` of one opened repository. A manifest reads its parts through that."""
        own = uuid.uuid4().hex
        return lambda hashes, decode: self.manifest(own + hashes, decode)

    def manifest(self, key: str, decode: Callable[[], Content]) -> Content:
        """Give the one decoded copy of a manifest, which counts for as long as anyone has it."""
        if not isinstance(account := ACCOUNT.get(), Account) or account.closed:
            # A worker thread asks. Its account is made here, so it does not wait either.
            with self.account():
                return self.manifest(key, decode)
        with self._changed:
            account.manifest = None
            self._changed.wait_for(lambda: key not in self._decoding)
            if (content := self._alive.get(key)) is not None:
                return self._lend(key, content, account)
            self._decoding.add(key)
        try:
            with temporarily():
                weight = weigh_content(content := decode()).held
                with self._changed:
                    self.used += weight
                    self._alive[key], self._weights[id(content)] = content, weight
                    weakref.finalize(content, self._forget, id(content)).atexit = False
                    return self._lend(key, content, account)
        finally:
            with self._changed:
                self._decoding.remove(key)
                self._changed.notify_all()

    def _can_wait(self, account: Account) -> bool:
        """Say whether another holder can still give memory back. If all wait, one gives up."""
        others = self._holders - {account}
        return bool(others - self._stuck if account in self._holders else others)

    def _lend(self, key: str, content: Content, account: Account) -> Content:
        self._holders.add(account)
        account.manifest = self._kept[key] = content
        self._kept.move_to_end(key)
        while len(self._kept) > _KEPT_MANIFESTS or (
            len(self._kept) > 1 and sum(map(self._weight_of, self._kept.values())) > self._total / 8
        ):
            self._kept.popitem(last=False)
        return content

    def _weight_of(self, content: Content | None) -> int:
        return self._weights.get(id(content), 0)

    def _forget(self, identity: int) -> None:
        self.give_back(self._weights.pop(identity))

    def _too_large(self, needed: int) -> TooLarge:
        return TooLarge(
            f"this request needs at least {needed // MiB} MiB, too much of the server's "
            f"{self._total // MiB} MiB; ask for a part of the tree or a shorter list, keep "
            "numbers in arrays of bytes, or raise TREEVAULT_TREE_MEMORY"
        )


class Accounting:
    """The middleware that gives each request an Account, and closes it after the last byte."""

    def __init__(self, app: ASGIApp, memory: Memory) -> None:
        self._app, self._memory = app, memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        with self._memory.account() as account:
            await self._app(scope, receive, partial(_send_counted, account, send))
            _collect_cycles(account)


async def _send_counted(account: Account, send: Send, message: Message) -> None:
    """Keep the end of a reply in the account until its reader has taken it."""
    if (size := len(message.get("body", b""))) > _SOCKET_BYTES and not message.get("more_body"):
        _collect_cycles(account)
        account.release(max(0, account.reserved - size))
        # uvicorn waits for its buffer to drain before each write, and not after the last.
        await send({**message, "more_body": True})
        message = {"type": "http.response.body"}
    await send(message)


def _collect_cycles(account: Account) -> None:
    """Free the trees that tracebacks, templates and recursive functions keep in cycles."""
    if account.peak >= LARGE:
        gc.collect()
        account.peak = 0


def _busy() -> Unavailable:
    return Unavailable("the server is busy with other large trees; try again")
