"""`find` and `history`."""

from typing import Annotated

from treevault_app import display
from treevault_app.cli.labels import Meta, parse_meta
from treevault_app.cli.options import (
    AsJson,
    Location,
    open_vault,
)
from treevault_app.cli.organise import Mode
from treevault_app.cli.output import Styled, print_json, print_table, say
from treevault_app.cli.parameters import Argument, Option
from treevault_schemas.json.dataclasses import encode

Limit = Annotated[int | None, Option(min=1, metavar="N", help="Show at most this many.")]


def find(
    pattern: Annotated[str, Argument(metavar="[PATTERN]", help="Runs, such as 'sweep-*'.")] = "*",
    *,
    metric: Annotated[str | None, Option(metavar="NAME", help="The metric to rank by.")] = None,
    mode: Annotated[Mode | None, Option(help="Which end of the metric is best.")] = None,
    tag: Annotated[str | None, Option("--tag", metavar="TAG", help="Only with this tag.")] = None,
    meta: Meta = None,
    limit: Limit = None,
    vault: Location,
    json: AsJson = False,
) -> None:
    """List checkpoints across runs: the best first, or else the newest."""
    wanted = parse_meta(meta)
    with open_vault(vault) as opened:
        found = opened.find(
            pattern,
            metric=metric,
            mode=mode.value if mode else None,
            tag=tag,
            meta=wanted,
            limit=limit,
        )
    if json:
        return print_json(list(map(encode, found)))
    if not found:
        return say("No checkpoint matches")
    names = [metric] if metric else []
    digits = display.digits_for(each.metrics.get(name) for each in found for name in names)
    rows: list[list[str | Styled]] = [
        [
            each.ref,
            *(display.number(each.metrics.get(name), digits) for name in names),
            display.moment(each.created),
            Styled(", ".join(each.tags), "green"),
        ]
        for each in found
    ]
    print_table(["ref", *(f">{name}" for name in names), "created", "tags"], rows)


def history(
    run: Annotated[str | None, Argument(metavar="[RUN]", help="Left out: all runs.")] = None,
    *,
    kind: Annotated[str | None, Option(help="Only this kind, such as deleted.")] = None,
    actor: Annotated[str | None, Option(help="Only this token's changes.")] = None,
    limit: Limit = None,
    vault: Location,
    json: AsJson = False,
) -> None:
    """List the changes, oldest first, and who made them. A limit takes the newest."""
    with open_vault(vault) as opened:
        events = opened.history(run, kind=kind, actor=actor, limit=limit)
    if json:
        return print_json(list(map(encode, events)))
    if not events:
        return say(f"The history has nothing{f' of {run}' if run else ''}")
    has_actors = any(event.actor for event in events)
    rows = [
        [
            str(event.id),
            display.moment(event.time),
            *[event.actor or ""] * has_actors,
            event.kind,
            (event.run or "") + ("" if event.step is None else f"@{event.step}"),
            display.happening(event),
        ]
        for event in events
    ]
    print_table([">id", "time", *["actor"] * has_actors, "event", "ref", "details"], rows)
