"""These fail when uvicorn moves a part that `connections.py` leans on."""

import asyncio

import uvicorn
from uvicorn.server import ServerState

from treevault_app.server.connections import WatchedConnection


def test_uvicorn_still_has_the_methods_that_are_overridden():
    ours = {name for name in vars(WatchedConnection) if not name.startswith("_")}
    assert ours and ours <= set(vars(WatchedConnection.__base__))


def test_uvicorn_still_has_the_attributes_that_are_used():
    async def attributes():
        config = uvicorn.Config(lambda scope, receive, send: None, log_config=None)
        return set(dir(WatchedConnection(config, ServerState(), {})))

    used = {"app_state", "cycle", "loop", "send_400_response", "timeout_keep_alive", "transport"}
    assert used <= asyncio.run(attributes())
