"""`token create`, `ls`, `rotate` and `revoke`."""

import re
import sys
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any
from urllib.parse import quote

from treevault_app import display
from treevault_app.cli.options import PROJECT_IN_URL, AsJson, Location, ask_server
from treevault_app.cli.output import print_json, print_table, say
from treevault_app.cli.parameters import Argument, Option
from treevault_schemas.errors import Forbidden, InvalidInput

Name = Annotated[str, Argument(metavar="NAME", help="The token's name, as in the history.")]
Project = Annotated[
    str | None,
    Option("--project", metavar="PROJECT", help="[default: the one in the vault's URL]"),
]

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}


def create(
    name: Name,
    *,
    role: Annotated[str, Option("--role", metavar="ROLE", help="read, save, write or admin.")],
    project: Project = None,
    expires: Annotated[
        str | None, Option(metavar="TIME", help="Such as 12h, 30d or 1y.  [default: never]")
    ] = None,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Create a token and print it, this once."""
    new = {"name": name, "role": role, "expires_in": None if expires is None else _seconds(expires)}
    _print_secret(ask_server(vault, "POST", "/v1/tokens", new, project=project), json)


def rotate(
    name: Name,
    *,
    overlap: Annotated[
        str, Option(metavar="TIME", help="How long the old secret stays valid, such as 1h.")
    ],
    project: Project = None,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Give a token a new secret and print it, this once."""
    rotation = {"overlap": _seconds(overlap)}
    project, path = _locate(vault, name, project)
    _print_secret(ask_server(vault, "POST", f"{path}/rotate", rotation, project=project), json)


def _print_secret(token: Any, json: bool) -> None:
    if json:
        return print_json(token)
    print(token["token"])
    if sys.stdout.isatty():
        print("Keep it now: it cannot be shown again.", file=sys.stderr)


def ls(*, project: Project = None, vault: Location, json: AsJson = False) -> None:
    """List the tokens with their last use."""
    tokens = _tokens(vault, project)
    if json:
        return print_json(tokens)
    if not tokens:
        return say("No tokens yet: `treevault token create NAME --role ROLE` makes one")
    rows = [
        [token["name"], token["project"], token["role"]]
        + [_time(token[field]) for field in ("created", "expires", "last_used")]
        for token in tokens
    ]
    print_table(["token", "project", "role", "created", "expires", "last used"], rows)


def revoke(name: Name, *, project: Project = None, vault: Location, json: AsJson = False) -> None:
    """Revoke a token. Without --project, it is found by its name."""
    project, path = _locate(vault, name, project)
    ask_server(vault, "DELETE", path, project=project)
    if json:
        return print_json({"name": name, "project": project})
    say(f"Revoked {name} of {project}" if project else f"Revoked {name}")


def _locate(vault: str, name: str, project: str | None) -> tuple[str | None, str]:
    """Return the project of the token with this name, and the token's route."""
    if project is None:
        projects = [token["project"] for token in _tokens(vault, None) if token["name"] == name]
        if projects[1:]:
            choices = " or ".join(f"--project {project!r}" for project in projects)
            raise InvalidInput(f"{len(projects)} tokens are named {name!r}; add {choices}")
        project = projects[0] if projects else None
    return project, f"/v1/tokens/{quote(name, safe='', errors='replace')}"


def _tokens(vault: str, project: str | None) -> Any:
    """List the named project's tokens. If none is named, list all that the caller may see."""
    if project is None and not PROJECT_IN_URL.search(vault):
        with suppress(Forbidden):
            return ask_server(vault, "GET", "/v1/tokens", all=True)["items"]
    return ask_server(vault, "GET", "/v1/tokens", project=project)["items"]


def _seconds(text: str) -> int:
    """
    >>> _seconds("30d")
    2592000
    """
    found = re.fullmatch(r"([0-9]{1,12}) ?([smhdwy])", text.strip())
    if not found:
        raise InvalidInput(f"{text!r} is no length of time; write it as 90m, 12h, 30d, 8w or 1y")
    return int(found[1]) * _SECONDS[found[2]]


def _time(text: str | None) -> str:
    return display.moment(datetime.fromisoformat(text)) if text else "never"
