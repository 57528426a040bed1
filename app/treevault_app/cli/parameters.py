"""Making a click command from a function whose parameters are annotated with their help.

Typer does the same, but it imports pydantic to do so, which takes longer than most commands.
"""

import inspect
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import click


class Option:
    """Marks a parameter as an option, as in `Annotated[int, Option(help="…")]`.

    The flag defaults to the parameter's name. The other settings are those of `click.Option`.
    """

    def __init__(
        self, flag: str = "", *, min: int | None = None, exists: bool = False, **settings: Any
    ) -> None:
        self.flag, self.min, self.exists, self.settings = flag, min, exists, settings


class Argument(Option):
    """Marks a parameter as positional."""


def command_of(name: str, function: Callable[..., None]) -> click.Command:
    """Make the command. A parameter named `context` gets click's context."""
    parameters = dict(inspect.signature(function).parameters)
    takes_context = parameters.pop("context", None)

    def call(**values: Any) -> None:
        # click gives a repeated parameter as a tuple, which is empty if it was left out.
        values |= {key: list(v) or None for key, v in values.items() if type(v) is tuple}
        function(**values, **({"context": click.get_current_context()} if takes_context else {}))

    markers = {name: get_args(each.annotation)[1] for name, each in parameters.items()}
    described = [
        f"{marker.settings.get('metavar', name.upper())}  {marker.settings['help']}"
        for name, marker in markers.items()
        if isinstance(marker, Argument)
    ]
    return click.Command(
        name,
        callback=call,
        params=list(map(_click_parameter, parameters.values())),
        help="\n\n".join([inspect.cleandoc(function.__doc__ or ""), *described]),
    )


def _click_parameter(parameter: inspect.Parameter) -> click.Parameter:
    kind, marker = get_args(parameter.annotation)
    if get_origin(kind) is UnionType:
        [kind] = [each for each in get_args(kind) if each is not NoneType]
    if is_list := get_origin(kind) is list:
        [kind] = get_args(kind)
    settings = {"type": _click_type(kind, marker), **marker.settings}
    if parameter.default is parameter.empty:
        settings["required"] = "callback" not in settings  # A callback supplies the default.
    elif parameter.default is not None:
        settings["default"] = parameter.default
    if isinstance(marker, Argument):
        del settings["help"]
        settings.setdefault("required", False)
        return click.Argument([parameter.name], nargs=-1 if is_list else 1, **settings)
    flag = marker.flag or "--" + parameter.name.replace("_", "-")
    settings |= {"is_flag": True} if kind is bool else {"multiple": is_list}
    return click.Option([flag, parameter.name], **settings)


def _click_type(kind: type, marker: Option) -> Any:
    if kind is Path:
        return click.Path(exists=marker.exists, path_type=Path)
    if issubclass(kind, Enum):
        return click.Choice(kind)
    return kind if marker.min is None else click.IntRange(marker.min)
