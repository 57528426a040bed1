"""How values and errors travel from one rank to another: as JSON, and never pickled."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from treevault_schemas.errors import BY_CODE, TreevaultError
from treevault_schemas.tree.scalars import Json

T = TypeVar("T")


class AsJson(NamedTuple, Generic[T]):
    encode: Callable[[T], Json]
    decode: Callable[[Json], T]


PLAIN: AsJson[Json] = AsJson(lambda value: value, lambda data: data)


def error_json(error: BaseException, prefix: str = "") -> Json:
    known = error if isinstance(error, TreevaultError) else TreevaultError(repr(error))
    return {"code": known.code, "message": f"{prefix}{known}", "path": known.path}


def error_from(data: Json) -> TreevaultError:
    return BY_CODE.get(data["code"], TreevaultError)(data["message"], path=data["path"])
