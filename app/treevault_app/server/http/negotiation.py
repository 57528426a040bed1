"""Choosing the format of a request's body and of its reply."""

from enum import StrEnum
from typing import TYPE_CHECKING

from starlette.requests import Request

from treevault.formats import FORMATS, OUTPUTS, Format, Output
from treevault_app.server.http.bodies import media_type
from treevault_app.server.http.errors import Problem, wrong_media_type

if TYPE_CHECKING:
    FormatName = str
    OutputName = str
else:
    FormatName = StrEnum("FormatName", list(FORMATS))
    OutputName = StrEnum("OutputName", list(OUTPUTS))

_BY_MEDIA_TYPE = {format.media_type: format for format in FORMATS.values()}
_BY_MEDIA_TYPE |= dict.fromkeys(
    ("application/msgpack", "application/x-msgpack", "application/vnd.msgpack"), FORMATS["msgpack"]
)
# Clients accept application/octet-stream for anything, so raw is chosen only by its name.
_ACCEPTED: dict[str, Output] = {**_BY_MEDIA_TYPE, OUTPUTS["npy"].media_type: OUTPUTS["npy"]}


def refuse_encoded(request: Request) -> None:
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Problem(415, "unsupported_media_type", "send the body without a Content-Encoding")


def body_format(request: Request, name: str | None) -> Format:
    refuse_encoded(request)
    if name is not None:
        return FORMATS[name]
    given = media_type(request)
    if given not in _BY_MEDIA_TYPE:
        others = [format.media_type for format in FORMATS.values() if format.name != "json"]
        raise wrong_media_type(given, ["application/json", *others, "add ?format= to the URL"])
    return _BY_MEDIA_TYPE[given]


def reply_format(accept: str, name: str | None) -> Output:
    """Choose by the `format` parameter, or else by the Accept header.

    >>> reply_format("application/json;q=0.5, application/msgpack", None).name
    'msgpack'
    >>> reply_format("text/html, */*;q=0.8", None).name
    'json'
    """
    if name is not None:
        return OUTPUTS[name]
    best, best_weight = OUTPUTS["json"], 0.0
    for item in accept.lower().replace(" ", "").split(","):
        wanted, *parameters = item.split(";")
        try:
            weight = next((float(p[2:]) for p in parameters if p.startswith("q=")), 1.0)
        except ValueError:
            continue
        if wanted in _ACCEPTED and weight > best_weight:
            best, best_weight = _ACCEPTED[wanted], weight
    return best
