"""Starting the server: the repository, the token, and uvicorn with its workers."""

import math
import os
import secrets
import ssl
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import uvicorn

from treevault.client.tokens import read_token_file
from treevault_app.server.auth.authenticate import open_oidc
from treevault_app.server.connections import WatchedConnection
from treevault_app.server.monitoring.logs import log_config
from treevault_app.server.settings import Settings, read_settings
from treevault_schemas.errors import InvalidInput
from treevault_storage.repository import Repository


def serve(**given: Any) -> None:
    """Run until SIGTERM or Ctrl-C. The keywords are the fields of `Settings`."""
    settings = read_settings(**given)
    makes_token = settings.needs_token and settings.token is None
    if makes_token and "://" in settings.data:
        raise InvalidInput(
            "this address needs a token, and there is no data directory to keep one in; "
            "set TREEVAULT_TOKEN, to the same value for every replica"
        )
    # These are tried here first, so that a fault is one clear error and not one for each worker.
    _check_certificate(settings)
    open_oidc(settings)
    with closing(Repository(settings.data)) as repository:
        repository.create()
    if makes_token:
        file = Path(settings.data).expanduser().absolute() / "token"
        settings = read_settings(**given | {"token": _kept_token(file)})
        print(f"treevault: clients need the token in {file}", file=sys.stderr, flush=True)
    with ExitStack() as exits:
        # Workers are new processes, which take all of this from their environment.
        for name, value in settings:
            if name in Settings.model_fields:
                os.environ[f"TREEVAULT_{name.upper()}"] = "" if value is None else str(value)
        if settings.workers > 1:
            shared = exits.enter_context(TemporaryDirectory(prefix="treevault-metrics-"))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = shared
        _run(settings)


def _check_certificate(settings: Settings) -> None:
    if settings.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
        except OSError as error:
            raise InvalidInput(
                f"ssl_certfile and ssl_keyfile must be a PEM certificate and its key: {error}"
            ) from None


def _kept_token(file: Path) -> str:
    if not file.exists():
        # Readable by its owner alone, and linked into place whole, so that racing servers agree.
        with NamedTemporaryFile("w", dir=file.parent, prefix=".token-") as draft:
            print(secrets.token_urlsafe(32), file=draft, flush=True)
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, file)
    return read_token_file(file)


def _run(settings: Settings) -> None:
    uvicorn.run(
        "treevault_app.server.app:create_app",
        factory=True,
        host=settings.host,
        port=settings.port,
        workers=settings.workers,
        http=WatchedConnection,
        ws="none",
        lifespan="on",
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        log_config=log_config(settings.log_level),
        access_log=False,
        server_header=False,
        timeout_keep_alive=math.ceil(settings.stall_seconds),
        timeout_graceful_shutdown=settings.shutdown_seconds,
        # Parsing a large manifest holds the GIL for longer than the default allows.
        timeout_worker_healthcheck=120,
    )
