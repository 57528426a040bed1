"""Roles, callers, and the decorator with which a route declares the role that it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

Role = Literal["anyone", "read", "save", "write", "admin", "service"]
"""A role includes the roles before it. `service` administers the root and every project."""
ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True)
class Identity:
    """Who sent a request. `name` is the `actor` of its events, and `project` is "" for the root.

    >>> ci = Identity("ci", "save", "vision")
    >>> ci.may("read"), ci.may("write")
    (True, False)
    """

    name: str
    role: Role
    project: str = ""
    signed_in: bool = False
    """True if the request came with a browser's session."""

    def may(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)


ANONYMOUS = Identity("", "anyone")


def needs(role: Role) -> Callable[[Endpoint], Endpoint]:
    """Declare the lowest role that may use a route. It goes below the router's decorator."""

    def declare(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["role"] = role
        return endpoint

    return declare


def declared_role(endpoint: Callable[..., Any]) -> Role:
    if "role" not in vars(endpoint):
        raise TypeError(f"the route {endpoint.__name__} must declare its role with @needs")
    role: Role = vars(endpoint)["role"]
    return role
