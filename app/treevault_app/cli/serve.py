"""The command `serve`, which starts the server."""

from typing import Annotated

import click

from treevault_app.cli.parameters import Option
from treevault_schemas.errors import InvalidInput


def serve(
    context: click.Context,
    data: Annotated[
        str | None,
        Option(
            metavar="LOCATION", help="A directory, or s3://bucket/prefix.  [default: checkpoints]"
        ),
    ] = None,
    host: Annotated[
        str | None, Option(help="Any other address needs a token.  [default: 127.0.0.1]")
    ] = None,
    port: Annotated[int | None, Option(help="[default: 8700]")] = None,
    workers: Annotated[int | None, Option(help="Processes.  [default: 1]")] = None,
    allowed_hosts: Annotated[
        str | None, Option(metavar="NAMES", help="A proxy's host names, with commas.")
    ] = None,
    prefix: Annotated[
        str | None, Option(metavar="PATH", help="A proxy's path to it, such as /vault.")
    ] = None,
    ssl_certfile: Annotated[
        str | None, Option(metavar="FILE", help="Serve HTTPS with this certificate.")
    ] = None,
    ssl_keyfile: Annotated[
        str | None, Option(metavar="FILE", help="The certificate's private key.")
    ] = None,
) -> None:
    """Run the server: the HTTP API and the web pages.

    Each option is also a variable, such as TREEVAULT_PORT.
    """
    source = context.find_root().get_parameter_source("vault")
    if source is not None and source.name == "COMMANDLINE":
        raise InvalidInput("serve takes its location from --data, not --vault")

    from treevault_app.server import serve as server

    server.serve(**context.params)
