"""The app of one worker: its repositories, routes and middleware."""

import ctypes
import gc
import platform
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from importlib.metadata import version
from typing import NoReturn

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from treevault_app import web
from treevault_app.server.auth.authenticate import Authenticator
from treevault_app.server.auth.authorize import admit
from treevault_app.server.http import openapi
from treevault_app.server.http.middleware import ExchangeMiddleware
from treevault_app.server.limits.concurrency import Capacity
from treevault_app.server.limits.memory import Accounting, Memory
from treevault_app.server.monitoring.health import Health
from treevault_app.server.projects.service import Service
from treevault_app.server.routes import (
    analyses,
    checkpoints,
    docs,
    events,
    files,
    history,
    hub,
    operations,
    packs,
    projects,
    runs,
    tokens,
    trees,
    types,
    uploads,
)
from treevault_app.server.settings import Settings, read_settings
from treevault_schemas.limits import MiB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

# Routes are tried in order, and the client's are the busiest.
ROUTERS = (
    uploads.router,
    packs.router,
    trees.router,
    files.router,
    checkpoints.router,
    runs.router,
    history.router,
    events.router,
    types.router,
    analyses.router,
    operations.router,
    projects.router,
    tokens.router,
    docs.router,
    web.router,
    hub.router,  # Last, since its routes begin with any run's name.
)


def create_app(settings: Settings | None = None) -> FastAPI:
    app = openapi.Api(
        title="treevault",
        version=version("treevault"),
        description=openapi.DESCRIPTION,
        openapi_tags=openapi.TAGS,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        openapi_url=None,
        lifespan=_lifespan,
        dependencies=[Depends(admit)],
        exception_handlers={HTTPException: _pass_on, RequestValidationError: _pass_on},
    )
    app.state.settings = settings or read_settings()
    app.add_middleware(ExchangeMiddleware, settings=app.state.settings, error_page=web.error_page)
    app.state.memory = Memory(int(app.state.settings.tree_memory), app.state.settings.queue_seconds)
    app.add_middleware(Accounting, memory=app.state.memory)
    for router in ROUTERS:
        app.include_router(router)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    _tune_process()
    settings: Settings = app.state.settings
    app.state.capacity = Capacity(settings)
    sharing = app.state.memory.manifest_cache
    with closing(Service(settings.data, sharing)) as app.state.service:
        app.state.authenticator = Authenticator(settings, app.state.service)
        app.state.health = Health(app.state.service.root.ping, settings.queue_seconds)
        yield


def _tune_process() -> None:
    if platform.libc_ver()[0] == "glibc":
        # Chunks pass through dozens of threads, and each would keep its own spare megabytes. One
        # shared arena keeps enough for a transfer's buffers, so they are not faulted in each time.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 8 * MiB)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * MiB)
    # Requests make few cycles, and the objects of start-up never become garbage.
    gc.freeze()
    gc.set_threshold(100_000)
    sys.setswitchinterval(0.001)  # A small request waits for the GIL dozens of times.


async def _pass_on(request: Request, error: Exception) -> NoReturn:
    """Keep FastAPI from writing an error reply, since `ExchangeMiddleware` writes them all."""
    raise error
