"""`project create`, `ls`, `set` and `rm`."""

from typing import Annotated
from urllib.parse import quote

from treevault_app import display
from treevault_app.cli.options import AsJson, Location, ask_server
from treevault_app.cli.output import print_json, print_table, say
from treevault_app.cli.parameters import Argument, Option

Name = Annotated[str, Argument(metavar="PROJECT", help="The project's name.")]
Quota = Annotated[
    str, Option(metavar="SIZE", help="The most that it may store, such as 2TB, or `none`.")
]


def create(name: Name, *, quota: Quota = "none", vault: Location, json: AsJson = False) -> None:
    """Create a vault of its own under /p/PROJECT."""
    project = ask_server(vault, "POST", "/v1/projects", {"name": name, "quota": _size(quota)})
    if json:
        return print_json(project)
    say(f"Created {name} at /p/{name}, with {_quota_text(project['quota'])}")


def ls(*, vault: Location, json: AsJson = False) -> None:
    """List the projects with their use and quota."""
    projects = ask_server(vault, "GET", "/v1/projects")["items"]
    if json:
        return print_json(projects)
    if not projects:
        return say("No projects yet: `treevault project create NAME` makes one")
    rows = [
        [
            project["name"],
            "unreadable" if (used := project["stored_bytes"]) is None else display.size(used),
            display.size(project["quota"]) if project["quota"] else "",
            f"{used / project['quota']:.0%}" if project["quota"] else "",
        ]
        for project in projects
    ]
    print_table(["project", ">stored", ">quota", ">used"], rows)


def set_quota(name: Name, *, quota: Quota, vault: Location, json: AsJson = False) -> None:
    """Change a project's quota."""
    project = ask_server(vault, "PATCH", _path(name), {"quota": _size(quota)})
    if json:
        return print_json(project)
    used = display.size(project["stored_bytes"])
    say(f"{name} stores {used}, with {_quota_text(project['quota'])}")


def rm(
    name: Name,
    *,
    force: Annotated[bool, Option("--force", help="Even if it has checkpoints.")] = False,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Erase a project with its history and its tokens. There is no undo."""
    ask_server(vault, "DELETE", _path(name), force=force)
    return print_json({"name": name}) if json else say(f"Erased {name}")


def _path(name: str) -> str:
    return f"/v1/projects/{quote(name, safe='', errors='replace')}"


def _size(quota: str) -> str | None:
    return None if quota.lower() == "none" else quota


def _quota_text(quota: int | None) -> str:
    return f"a quota of {display.size(quota)}" if quota else "no quota"
