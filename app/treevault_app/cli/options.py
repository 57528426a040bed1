"""The options that commands share, and the vault that they name."""

import re
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import click

from treevault_app.cli.parameters import Argument, Option
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.refs import is_url

if TYPE_CHECKING:
    from treevault import Vault
    from treevault_schemas.store import Store

VAULT_HELP = "A directory, a server's URL, or s3://bucket/prefix."
JSON_HELP = "Print JSON, for scripts."
PROJECT_IN_URL = re.compile(r"(?<!/)/p/[^/,]+/*(?=,|$)")


def _inherit(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    """Let a shared option stand before the command's name as well as after it."""
    return context.find_root().params[str(parameter.name)] if value in (None, False) else value


Location = Annotated[
    str,
    Option(
        metavar="LOCATION",
        callback=_inherit,
        help=f"{VAULT_HELP}  [default: TREEVAULT_URL, or else checkpoints]",
    ),
]
AsJson = Annotated[bool, Option("--json", callback=_inherit, help=JSON_HELP)]

RefArgument = Annotated[str, Argument(metavar="REF", help="run@step, run@tag or run.")]
RunArgument = Annotated[str, Argument(metavar="RUN", help="The name of a run.")]
Subtree = Annotated[
    str, Option("--path", metavar="PATH", help="""Only this subtree, such as "['model']".""")
]

Step = Annotated[int | None, Option(help="The new step.  [default: the highest plus one]")]
Tags = Annotated[list[str] | None, Option("--tag", metavar="TAG", help="Tag it. May be repeated.")]
Metrics = Annotated[
    list[str] | None, Option("--metric", metavar="NAME=VALUE", help="May be repeated.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the step if it exists.")]
Force = Annotated[bool, Option("--force", help="Do so even to a tagged checkpoint.")]


def open_vault(location: str, *, create: bool = False, token: str | None = None) -> "Vault":
    import treevault

    if not location:
        raise InvalidInput("the vault's location is empty; give a directory or a URL")
    return treevault.open(location, token=token, create=create)


@contextmanager
def open_store(location: str) -> Iterator["Store"]:
    """Open only the store, for a listing. On files that spares importing the whole library."""
    if location and not is_url(location):
        from treevault_storage.repository import Repository

        with closing(Repository(location, create=False)) as repository:
            yield repository
    else:
        with open_vault(location) as vault:
            yield vault.store


def ask_server(
    location: str,
    method: str,
    path: str,
    data: Any = None,
    *,
    project: str | None = None,
    **query: object,
) -> Any:
    """Return the JSON reply of a route. `project` replaces the one in the URL; "" is the root."""
    from treevault.client import Client

    if not is_url(location):
        raise InvalidInput(
            "projects and tokens belong to a server; name it with --vault or TREEVAULT_URL, "
            "such as http://127.0.0.1:8700"
        )
    if project is not None:
        within = project and f"/p/{quote(project, safe='', errors='replace')}"
        urls = PROJECT_IN_URL.sub("", location).split(",")
        location = ",".join(url.strip().rstrip("/") + within for url in urls)
    with closing(Client(location)) as client:
        return client.ask(method, path, data, key=secrets.token_hex(16), **query)


def parse_metrics(given: list[str] | None) -> dict[str, float]:
    """Read each NAME=VALUE.

    >>> parse_metrics(["loss=2.5", "val/acc=0.9"])
    {'loss': 2.5, 'val/acc': 0.9}
    """
    metrics: dict[str, float] = {}
    for text in given or ():
        name, _, value = text.rpartition("=")
        if name in metrics:
            raise InvalidInput(f"the metric {name!r} is given twice")
        try:
            metrics[name] = float(value)
        except ValueError:
            raise InvalidInput(f"{text!r} is not a metric; write it as loss=2.31") from None
    return metrics
