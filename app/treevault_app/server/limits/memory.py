"""The one budget for a worker's trees, lists and buffers.

A request reserves an estimate as it enters, and again when it opens or receives a tree, whose size
only then shows. A request that does not fit waits. Decoded manifests count too: their readers
share them, and they are kept while there is room.
"""

import ctypes
import gc
import platform
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from cachetools import LRUCache
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treevault_app.server.limits import estimates
from treevault_schemas.budget import ACCOUNT, LARGE
from treevault_schemas.errors import TooLarge, Unavailable
from treevault_schemas.limits import KiB, MiB
from treevault_schemas.manifest.content import Content

Estimate = Callable[[Content, estimates.Weight], int]
"""Gives the bytes that a request needs to work on a manifest."""
_SOCKET_BYTES = 64 * KiB
"""The kernel takes a reply of this size at once, however slow its reader is."""
_STEP = 64 * KiB
"""A parser reserves for every value, so an account takes the budget's lock only once a step."""


class Account:
    """The memory that one request holds."""

    def __init__(self, memory: "Memory", estimate: Estimate) -> None:
        self._memory, self._estimate = memory, estimate
        self._loop_thread = threading.get_ident()
        self.reserved = self.peak = self._spare = self._for_reading = 0
        self.closed = False
        self.manifest: Content | None = None
        """The last manifest that the request opened. It may keep the tree and drop the Content."""

    def reserve(self, nbytes: int) -> None:
        if self._spare < nbytes and not self.closed:  # A task can outlive its request.
            step = max(nbytes - self._spare, _STEP)
            # The event loop must never wait. `Capacity.reserve` tries again in a thread.
            self._memory.take(self, step, wait=threading.get_ident() != self._loop_thread)
            self._spare += step
            if self.peak < LARGE <= self.reserved:
                _return_free_pages()
            self.peak = max(self.peak, self.reserved)
        self._spare -= nbytes

    def resize(self, nbytes: int) -> None:
        """Hold `nbytes` in all, now that the data of the earlier steps is gone."""
        self._spare = 0
        if nbytes > self.reserved:
            self.reserve(nbytes - self.reserved)
        else:
            self._memory.give_back(self.reserved - nbytes)
            self.reserved = nbytes

    def reserve_to_read(self, content: Content, weight: estimates.Weight) -> None:
        """Reserve for the largest manifest that the request has opened so far."""
        needed = max(self._for_reading, self._estimate(content, weight))
        self.reserve(needed - self._for_reading)
        self._for_reading = needed


class Memory:
    def __init__(self, total: int, patience: float) -> None:
        self.total, self._patience, self.used = total, patience, 0
        self._changed = threading.Condition()  # Its lock is reentrant, as finalizers need.
        self._holders: set[Account] = set()
        self._stuck: set[Account] = set()
        """The accounts that have found too little since memory last came back."""
        self._decoding: set[str] = set()
        self._alive = weakref.WeakValueDictionary[str, Content]()
        self._weights: dict[int, estimates.Weight] = {}
        room = total // 8
        self._kept: LRUCache[str, Content] = LRUCache(
            room, lambda content: min(max(self._held_by(content), room // 64), room)
        )

    def take(self, account: Account, nbytes: int, wait: bool) -> None:
        with self._changed:
            needed = account.reserved + self._held_by(account.manifest) + nbytes
            # The last 16th is only for small requests, so that they pass while a large one runs.
            limit = self.total - (self.total // 16 if needed > self.total // 15 else 0)
            if needed > limit:
                raise self._too_large(needed)
            deadline = time.monotonic() + self._patience
            while self.used + nbytes > limit:
                if self._kept:
                    self._kept.popitem()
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
    def account(self, estimate: Estimate = lambda content, weight: 0) -> Iterator[Account]:
        """Open an account for the block, and for the threads that inherit its context."""
        token = ACCOUNT.set(account := Account(self, estimate))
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
                    account.resize(0)

    def manifest_cache(self) -> Callable[[str, Callable[[], Content]], Content]:
        """Make the function through which one opened repository decodes its manifests."""
        own = uuid.uuid4().hex  # A manifest reads its parts through the repository that decoded it.
        return lambda hashes, decode: self.manifest(own + hashes, decode)

    def manifest(self, key: str, decode: Callable[[], Content]) -> Content:
        """Return the one decoded copy of a manifest, and reserve what the request needs for it."""
        if not isinstance(account := ACCOUNT.get(), Account) or account.closed:
            with self.account():  # A background thread asks, outside any request.
                return self.manifest(key, decode)
        account.manifest = None
        content = self._decode_once(key, decode, account)
        with self._changed:
            self._holders.add(account)
            account.manifest = self._kept[key] = content
        account.reserve_to_read(content, self._weights[id(content)])
        return content

    def _decode_once(self, key: str, decode: Callable[[], Content], account: Account) -> Content:
        with self._changed:
            self._changed.wait_for(lambda: key not in self._decoding)
            if (content := self._alive.get(key)) is not None:
                return content
            self._decoding.add(key)
        before = account.reserved
        try:
            weight = estimates.weigh_content(content := decode())
            with self._changed:
                # The manifest counts for as long as any request or cache refers to it.
                self.used += weight.held
                self._alive[key], self._weights[id(content)] = content, weight
                weakref.finalize(content, self._forget, id(content)).atexit = False
            return content
        finally:
            with self._changed:
                account.resize(before)
                self._decoding.remove(key)
                self._changed.notify_all()

    def _can_wait(self, account: Account) -> bool:
        """True if another holder can still give memory back. If all of them wait, one gives up."""
        others = self._holders - {account}
        return bool(others - self._stuck if account in self._holders else others)

    def _held_by(self, content: Content | None) -> int:
        return 0 if content is None else self._weights[id(content)].held

    def _forget(self, identity: int) -> None:
        self.give_back(self._weights.pop(identity).held)

    def _too_large(self, needed: int) -> TooLarge:
        return TooLarge(
            f"this request needs at least {needed // MiB} MiB, too much of the server's "
            f"{self.total // MiB} MiB; ask for a part of the tree or a shorter list, keep "
            "numbers in arrays of bytes, or raise TREEVAULT_TREE_MEMORY"
        )


class Accounting:
    """The middleware that gives each request an Account, and closes it after the last byte."""

    def __init__(self, app: ASGIApp, memory: Memory) -> None:
        self._app, self._memory = app, memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        with self._memory.account(partial(estimates.to_read, Request(scope))) as account:
            scope["state"]["account"] = account
            await self._app(scope, receive, partial(_send_counted, account, send))
            _collect_cycles(account)
            del scope["state"]["account"]  # The account refers to the scope.


async def _send_counted(account: Account, send: Send, message: Message) -> None:
    """Keep the end of a reply in the account until its reader has taken it."""
    if (size := len(message.get("body", b""))) > _SOCKET_BYTES and not message.get("more_body"):
        _collect_cycles(account)
        account.resize(min(account.reserved, size))
        # uvicorn waits for its buffer to drain before each write, and not after the last.
        await send({**message, "more_body": True})
        message = {"type": "http.response.body"}
    await send(message)


def _collect_cycles(account: Account) -> None:
    """Free the trees that tracebacks, templates and recursive functions keep in cycles."""
    if account.peak >= LARGE:
        gc.collect()
        account.peak = 0


def _return_free_pages() -> None:
    """Return glibc's free pages to the system. Python maps other pages for a tree's objects."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _busy() -> Unavailable:
    return Unavailable("the server is busy with other large trees; try again")
