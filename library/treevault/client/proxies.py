"""The proxy that http_proxy, https_proxy, all_proxy and no_proxy name for a server."""

import socket
from base64 import b64encode
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment

from treevault_schemas.errors import InvalidInput


class Proxy(NamedTuple):
    variable: str
    host: str
    port: int
    headers: dict[str, str]

    def __str__(self) -> str:
        return f"{self.host}:{self.port}, the proxy in {self.variable}; no_proxy lists exceptions"


def proxy_for(scheme: str, host: str, port: int) -> Proxy | None:
    """Return the proxy to go through, or None. Loopback never goes through one."""
    proxies = getproxies_environment()
    kind = scheme if scheme in proxies else "all"
    host = host.removesuffix(".")
    exceptions = proxies.get("no", "").lower().replace(",", " ").split()
    if kind not in proxies or _is_local(host) or any(_covers(e, host, port) for e in exceptions):
        return None
    url, variable = proxies[kind], f"{kind}_proxy"
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme == "http" and parts.hostname:
            login = b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
            headers = {"Proxy-Authorization": f"Basic {login}"} if parts.username else {}
            return Proxy(variable, parts.hostname, parts.port or 80, headers)
    # Without the value, which may hold a password.
    raise InvalidInput(
        f"{variable} must be a proxy such as http://host:3128; "
        f"to reach {host} directly, list it in no_proxy"
    )


def _is_local(host: str) -> bool:
    """
    >>> [_is_local(host) for host in ("a.localhost", "127.1", "0.0.0.0", "::1", "10.0.0.1")]
    [True, True, True, True, False]
    """
    if address := _numeric(host):
        return address.is_loopback or address.is_unspecified
    return f".{host}".endswith(".localhost")


def _covers(exception: str, host: str, port: int) -> bool:
    """Say whether an entry of no_proxy (`*`, a domain, `host:port` or a network) fits the server.

    >>> _covers(".corp", "vault.corp", 80), _covers("10.0.0.0/8", "10.1.2.3", 80)
    (True, True)
    """
    name = exception.removesuffix(f":{port}").lstrip("*.").strip("[]")
    if address := _numeric(host):
        with suppress(ValueError):
            return address in ip_network(name, strict=False)
    return exception == "*" or f".{host}".endswith(f".{name}")


def _numeric(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(OSError):
        return IPv4Address(socket.inet_aton(host))
    with suppress(ValueError):
        address = ip_address(host)
        return getattr(address, "ipv4_mapped", None) or address
    return None
