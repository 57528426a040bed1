"""The rules that map the claims of an OIDC token to projects and roles."""

import re
import tomllib
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from treevault.projects.registry import PROJECT_NAME
from treevault_app.server.auth.roles import ROLES, Identity
from treevault_app.server.settings import IssuerUrl, Settings, describe_faults
from treevault_schemas.errors import Forbidden, InvalidInput
from treevault_schemas.tree.scalars import Json


class Rule(BaseModel):
    """Gives `role` in `project` to each token of `issuer` that has all of `claims`."""

    model_config = ConfigDict(extra="forbid")
    issuer: IssuerUrl
    claims: dict[str, Json] = Field(min_length=1)
    project: str | None = None
    role: Literal["read", "save", "write", "admin", "service"]

    @model_validator(mode="after")
    def _check_project(self) -> Self:
        if (self.role == "service") != (self.project is None):
            raise ValueError('every role but "service" needs a project, and "service" takes none')
        if self.project not in (None, "", "*") and not PROJECT_NAME.fullmatch(self.project or ""):
            raise ValueError('a project is a name, "" for the root, or "*" for all')
        return self

    def covers(self, project: str) -> bool:
        return self.project in (None, "*", project)


def read_rules(settings: Settings) -> list[Rule]:
    if (file := settings.oidc_rules) is None:
        return []
    try:
        match tomllib.loads(file.read_text("utf-8-sig")):
            case {"rule": [*tables], **others} if not others:
                return [Rule(**{"issuer": settings.oidc_issuer, **table}) for table in tables]
        raise ValueError("it must hold [[rule]] tables and nothing else")
    except (OSError, TypeError, ValueError) as error:
        cause = describe_faults(error) if isinstance(error, ValidationError) else error
        raise InvalidInput(f"bad rules in {file}: {cause}") from None


def caller_with(claims: Json, rules: Sequence[Rule], project: str) -> Identity:
    """Return the caller with the highest role that the rules give these claims in `project`.

    A caller without a role there is returned with another project, which the refusal then names.
    """
    if str(claims.get("email_verified")).lower() != "true":
        claims = {**claims, "email": None}  # At some providers, anyone can type any address.
    name = _name(claims)
    fitting = [r for r in rules if r.issuer == claims["iss"] and _matches(r.claims, claims)]
    if not fitting:
        raise Forbidden(f"no rule of this server gives {name!r} access")
    best = max(fitting, key=lambda rule: (rule.covers(project), ROLES.index(rule.role)))
    return Identity(name, best.role, project if best.covers(project) else best.project or "")


def _name(claims: Json) -> str:
    """Choose a name for the history. It has "@" or "oidc:", so it is no configured token's."""
    if "@" in str(email := claims.get("email")):
        return f"{email!s:.200}"
    return f"oidc:{claims.get('preferred_username') or claims['sub']!s:.200}"


def _matches(wanted: Json, claim: Json) -> bool:
    """A list matches if any of its items does, and `*` in a wanted string stands for any text.

    >>> _matches({"groups": "ml-*", "pod": {"namespace": ["a", "b"]}},
    ...          {"groups": ["staff", "ml-vision"], "pod": {"namespace": "b"}})
    True
    >>> _matches("a.c", "abc"), _matches("*", None), _matches(1, True), _matches({}, {})
    (False, False, False, False)
    """
    if isinstance(wanted, list):
        return any(_matches(item, claim) for item in wanted)
    if isinstance(claim, list):
        return any(_matches(wanted, item) for item in claim)
    if type(wanted) is not type(claim):
        return False
    if isinstance(wanted, dict):
        return bool(wanted) and all(_matches(wanted[key], claim.get(key)) for key in wanted)
    if isinstance(wanted, str):
        return bool(re.fullmatch(".*".join(map(re.escape, wanted.split("*"))), claim))
    return bool(wanted == claim)
