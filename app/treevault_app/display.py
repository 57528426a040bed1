"""Formatting numbers, policies and events, for both the commands and the web pages."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from treevault_schemas.runs.events import Event
from treevault_schemas.runs.retention import Retention
from treevault_schemas.tree.scalars import show

if TYPE_CHECKING:
    from treevault.analysis import Change, Nonfinite

REMOVALS = {
    "delete": "deleted",
    "delete_run": "deleted with its run",
    "overwrite": "overwritten",
    "retention": "removed by retention",
    "rollback": "removed by a rollback",
    "thinning": "replaced by thinning",
}
_PURGES = {
    "age": "after seven days",
    "gc": "by gc",
    "limit": "as the oldest of the automatic deletions",
    "room": "to make room for a save",
}
_STEPS_SHOWN = 6


def size(nbytes: int) -> str:
    """Print a number of bytes in decimal units.

    >>> size(327_650_304)
    '327.7 MB'
    """
    return decimal(nbytes)


def number(value: float | None, digits: int = 4) -> str:
    """Round a float to `digits`, or to more digits if it would look like a whole number.

    Integers are printed in full up to 128 bits.

    >>> number(0.000123456), number(2**60), number(float("nan")), number(None)
    ('0.0001235', '1152921504606846976', 'NaN', '')
    >>> number(0.99999), number(1.00005), number(2.5), number(2.50001)
    ('0.99999', '1.0001', '2.5', '2.500')
    """
    if value is None:
        return ""
    if isinstance(value, int):
        sign = "-" * (value < 0)
        return str(value) if value.bit_length() <= 128 else f"{sign}~2**{value.bit_length()}"
    if not math.isfinite(value):
        return exact(value)
    if float(text := f"{value:.{digits}g}") == value:
        return text
    text = f"{value:#.{digits}g}"
    is_whole = "e" not in text and float(text).is_integer()
    return number(value, digits + 1) if is_whole else text


def exact(value: object) -> str:
    """Print a number with every digit that is needed to read it back exactly.

    >>> exact(0.1 + 0.2), exact(2.0), exact(float("-inf"))
    ('0.30000000000000004', '2', '-Inf')
    """
    if value is None or isinstance(value, int):
        return number(value)
    return str(value).removesuffix(".0").replace("nan", "NaN").replace("inf", "Inf")


def digits_for(values: Iterable[float | None]) -> int:
    """Count the digits, at least four, that it takes to tell these values apart.

    >>> digits_for([2.31, 2.29]), digits_for([1.25, 1.250004, None])
    (4, 7)
    """
    finite = {value for value in values if type(value) is float and math.isfinite(value)}
    return next(n for n in range(4, 18) if len({f"{v:.{n}g}" for v in finite}) == len(finite))


def percent(ratio: float | None) -> str:
    """Print a ratio as a percentage with three digits.

    >>> percent(0.01234), percent(25.0), percent(float("inf"))
    ('1.23%', '2500%', 'Inf')
    """
    if ratio is None or not math.isfinite(ratio * 100):
        return number(ratio)
    return f"{ratio * 100:.0f}%" if 1 <= ratio < 1000 else f"{ratio * 100:.3g}%"


def largest_first(ratio: float | None) -> tuple[bool, float]:
    """A sort key that puts NaN first, then the largest ratio, and None last."""
    if ratio is None:
        return True, math.inf
    return (False, 0) if math.isnan(ratio) else (True, -ratio)


def transition(change: "Change") -> str:
    """Print both sides of a change, or one if they read the same."""
    return " → ".join(dict.fromkeys(filter(None, (change.before, change.after))))


def onset(found: "Nonfinite") -> str:
    """Say when a NaN began, claiming nothing about steps that the run has not kept."""
    if found.previous_step is None:
        return f"NaN or Inf is already in {found.ref}, the oldest checkpoint that the run has"
    before = f"step {found.previous_step}, the last one kept before it"
    return f"NaN or Inf first appears in {found.ref}, after {before}"


def counted(count: int, one: str, many: str = "") -> str:
    """Print a count with its noun, in the singular or the plural.

    >>> counted(1, "run"), counted(1200, "leaf", "leaves")
    ('1 run', '1,200 leaves')
    """
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def moment(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def saving(nbytes: int, stored_bytes: int) -> float:
    """Work out the share of `nbytes` that did not have to be stored."""
    return max(0.0, 1 - stored_bytes / nbytes) if nbytes else 0.0


def plain(value: Any) -> str:
    """Print a key or a value of meta: a string as it is, the rest as Python prints it.

    >>> plain("adam"), plain({"betas": [0.9, "auto"]})
    ('adam', "{'betas': [0.9, 'auto']}")
    """

    def spelled(item: Any) -> str:
        if type(item) is dict:
            return "{" + ", ".join(f"{show(k)}: {spelled(v)}" for k, v in item.items()) + "}"
        return f"[{', '.join(map(spelled, item))}]" if type(item) is list else show(item)

    return value if type(value) is str else spelled(value)


def rules(retention: Retention) -> str:
    """Say what a policy keeps.

    >>> rules(Retention(keep_last=3, keep_best=1, metric="loss"))
    'the last 3, the 1 with the lowest loss'
    """
    extreme = "lowest" if retention.mode == "min" else "highest"
    parts = [
        retention.keep_last and f"the last {retention.keep_last}",
        retention.keep_every and f"multiples of {retention.keep_every}",
        retention.keep_best and f"the {retention.keep_best} with the {extreme} {retention.metric}",
    ]
    kept = ", ".join(part for part in parts if part) or "everything"
    return kept + "".join(
        f", but {path} only in the last {n}" for path, n in retention.thin.items()
    )


def steps(numbers: Iterable[int]) -> str:
    """List a few steps, or give the range of many.

    >>> steps([300, 100]), steps(range(130))
    ('100, 300', '0 to 129 (130 in all)')
    """
    ordered = sorted(numbers)
    if len(ordered) > _STEPS_SHOWN:
        return f"{ordered[0]} to {ordered[-1]} ({len(ordered):,} in all)"
    return ", ".join(map(str, ordered))


def happening(event: Event) -> str:
    """Say what an event did, apart from its run, its step and who did it.

    >>> happening(Event(1, "restored", "gpt2", 400, datetime.now(), details={"by": "copy"}))
    'made the latest by a copy'
    """
    details = event.details
    several = f"steps {steps(event.steps)} " if len(event.steps) > 1 else ""
    match event.kind:
        case "saved":
            source = details.get("forked_from")
            return f"forked from {source}" if source else "saved"
        case "tagged" if details["to"] is None:
            return f"lost the tag {details['tag']}"
        case "tagged":
            moved = "" if details["from"] is None else f", which was at step {details['from']}"
            return f"got the tag {details['tag']}{moved}"
        case "labelled":
            lost_metrics, lost_meta = details.get("lost_metrics", {}), details.get("lost_meta", {})
            metrics = [
                (f"{metric} removed" if value is None else f"{metric} = {exact(value)}")
                + (f" (was {exact(lost_metrics[metric])})" if metric in lost_metrics else "")
                for metric, value in details.get("metrics", {}).items()
            ]
            meta = [
                f"meta {plain(key)} changed"
                + (f" (was {plain(lost_meta[key]):.200})" if key in lost_meta else "")
                for key in details.get("meta", ())
            ]
            return ", ".join(metrics + meta + [f"{f} added" for f in details.get("files", ())])
        case "deleted":
            fate = "to the trash" if details["trash"] else "for good"
            return f"{several}{REMOVALS[details['by']]}, {fate}"
        case "thinned":
            fate = "; the originals are in the trash" if details["trash"] else ", for good"
            return f"{several}thinned of {', '.join(details['paths'])}{fate}"
        case "purged":
            return f"{several}purged from the trash {_PURGES[details['by']]}"
        case "restored":
            cause = details.get("by")
            return f"made the latest by a {cause}" if cause else f"{several}restored from the trash"
        case "renamed":
            return f"renamed from {details['from']} to {details['to']}"
        case "policy_changed":
            return f"retention now keeps {rules(Retention(**details['to']))}"
        case "quota_changed":
            return f"quota set to {size(details['quota'])}" if details["quota"] else "quota lifted"
        case (
            "token_created"
            | "token_rotated"
            | "token_revoked"
            | "project_created"
            | "project_removed"
        ):
            what, done = event.kind.split("_")
            role = f", with the role {details['role']}" if "role" in details else ""
            return f"{done} the {what} {details['name']}{role}"
    facts = ", ".join(f"{key} {plain(value)}" for key, value in details.items() if value)
    return event.kind.replace("_", " ") + f": {facts}" * bool(facts)


def name(text: str) -> str:
    """Show the spaces of a name that a reader could not see or count.

    >>> name("my run"), name(" "), name("a  b ")
    ('my run', '␣', 'a␣␣b␣')
    """
    return re.sub(r"^ +| +$|  +", lambda spaces: "␣" * len(spaces[0]), text)


def printable(text: str) -> str:
    r"""Escape control characters, so that the text cannot steer a terminal.

    >>> print(printable("é\x1b[2J"))
    é\x1b[2J
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
