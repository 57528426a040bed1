"""OpenID Connect: checking the JWTs of trusted issuers, and a browser's code flow.

Authlib and joserfc speak the protocol. This file keeps each issuer's keys fresh.
"""

import json
import logging
import math
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio
import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.httpx_client import AsyncOAuth2Client
from authlib.oidc.core import CodeIDToken
from joserfc import jws, jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet

from treevault_app.server.auth.rules import read_rules
from treevault_app.server.settings import Settings
from treevault_schemas.errors import Unauthorized, Unavailable
from treevault_schemas.tree.scalars import Json

log = logging.getLogger(__name__)

# Neither "none" nor an HMAC, whose secret would be the issuer's public key.
_ALGORITHMS = [f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_SIGNATURES = jws.JWSRegistry(
    algorithms=[*_ALGORITHMS, "EdDSA", "Ed25519"], strict_check_header=False
)
_SKEW_SECONDS = 60
"""An issuer's clock may be this far ahead of ours."""
_FRESH_SECONDS, _USABLE_SECONDS = 300, 24 * 3600
"""Keys are fetched again after the first time. While that fails, they serve until the second."""
_PAUSE_SECONDS = 1
"""Anyone can send a token with an unknown key, so fetches are at least this far apart."""


class Issuer:
    """One provider's published metadata and keys."""

    def __init__(self, url: str, tls: ssl.SSLContext) -> None:
        self.url, self._tls, self._lock = url, tls, anyio.Lock()
        self._metadata: Json = None
        self._keys = KeySet([])
        self._tried = self._fetched = -math.inf

    async def metadata(self) -> Json:
        await self._refresh(needed=False)
        return self._metadata

    async def keys(self, key_id: Json) -> KeySet:
        await self._refresh(needed=key_id is not None and all(k.kid != key_id for k in self._keys))
        return self._keys

    async def _refresh(self, needed: bool) -> None:
        arrived = time.monotonic()
        needed = needed or arrived - self._fetched > _USABLE_SECONDS
        if needed or (arrived - self._tried > _FRESH_SECONDS and not self._lock.locked()):
            async with self._lock:
                if self._tried < arrived:  # Otherwise a request that waited with us has fetched.
                    await anyio.sleep(max(0, self._tried + _PAUSE_SECONDS - time.monotonic()))
                    await self._fetch()
        if needed and self._fetched < arrived:
            raise _away(self.url)

    async def _fetch(self) -> None:
        self._tried = time.monotonic()
        try:
            async with httpx2.AsyncClient(verify=self._tls) as http:
                reply = await http.get(f"{self.url.rstrip('/')}/.well-known/openid-configuration")
                metadata = reply.raise_for_status().json()
                if metadata["issuer"] != self.url:
                    raise ValueError(f"it calls itself {metadata['issuer']!r}")
                published = (await http.get(metadata["jwks_uri"])).raise_for_status().json()
            self._keys, self._metadata = KeySet.import_key_set(published), metadata
            self._fetched = self._tried
        except (httpx2.HTTPError, JoseError, LookupError, TypeError, ValueError) as error:
            log.error("the keys of the issuer %s cannot be fetched: %r", self.url, error)


class Oidc:
    """The issuer of the settings, at which people sign in, and any others that a rule names."""

    def __init__(self, settings: Settings, issuer: str) -> None:
        self.rules, self._settings = read_rules(settings), settings
        self._client_id = settings.oidc_client_id or settings.oidc_audience
        self._tls = ssl.create_default_context()
        urls = {issuer, *(rule.issuer for rule in self.rules)}
        self._issuers = {url: Issuer(url, self._tls) for url in urls}
        self._main = self._issuers[issuer]

    async def claims_of(self, bearer: str) -> Json:
        """Return the checked claims of a bearer JWT. Raises Unauthorized or Unavailable."""
        return (await self._decode(bearer, self._settings.oidc_audience)).claims

    async def sign_in_url(self, callback: str, state: str, nonce: str, verifier: str) -> str:
        """Return the provider's address at which a browser starts to sign in."""
        if not (endpoint := (await self._main.metadata()).get("authorization_endpoint")):
            raise Unauthorized(f"the issuer {self._main.url} has no sign-in for browsers")
        async with self._client(callback) as client:
            url, _ = client.create_authorization_url(endpoint, state, verifier, nonce=nonce)
        return str(url)

    async def finish_sign_in(self, callback: str, code: str, nonce: str, verifier: str) -> Json:
        """Exchange the code that the browser came back with for the person's checked claims."""
        metadata = await self._main.metadata()
        async with self._client(callback) as client:
            with _refusing(self._main.url):
                tokens = await client.fetch_token(
                    metadata["token_endpoint"], code=code, code_verifier=verifier
                )
                token = await self._decode(tokens.get("id_token", ""), self._client_id)
                expected = {"nonce": nonce, "client_id": self._client_id}
                expected["access_token"] = tokens["access_token"]
                issuer: Json = {"iss": {"value": self._main.url}}
                CodeIDToken(token.claims, token.header, issuer, expected).validate(
                    leeway=_SKEW_SECONDS
                )
            # Many providers give groups only at this endpoint. Without them, fewer rules match.
            with suppress(httpx2.HTTPError, KeyError, ValueError):
                more = (await client.get(metadata["userinfo_endpoint"])).raise_for_status().json()
                if more["sub"] == token.claims["sub"]:
                    return more | token.claims
        return token.claims

    async def _decode(self, text: str, audience: Json) -> jwt.Token:
        with _refusing(self._main.url):
            # Before the signature is checked, the token only chooses among the trusted issuers.
            unchecked = jws.extract_compact(text.encode(), registry=_SIGNATURES)
            claimed = json.loads(unchecked.payload)
            url = str(claimed.get("iss")) if isinstance(claimed, dict) else None
            if url not in self._issuers:
                raise Unauthorized(f"this server does not trust the JWT's issuer {url!r:.200}")
            keys = await self._issuers[url].keys(unchecked.headers().get("kid"))
            token = jwt.decode(text, keys, registry=_SIGNATURES)
            jwt.JWTClaimsRegistry(
                leeway=_SKEW_SECONDS,
                aud={"essential": True, "value": audience},
                exp={"essential": True},
                sub={"essential": True},
            ).validate(token.claims)
        if token.claims["exp"] <= time.time():  # The leeway is not meant to lengthen its life.
            raise Unauthorized("the JWT has expired")
        return token

    def _client(self, callback: str) -> AsyncOAuth2Client:
        return AsyncOAuth2Client(
            self._client_id,
            self._settings.oidc_client_secret,
            scope=self._settings.oidc_scopes,
            redirect_uri=callback,
            code_challenge_method="S256",
            verify=self._tls,
        )


@contextmanager
def _refusing(issuer: str) -> Iterator[None]:
    """Turn the libraries' errors into ours."""
    try:
        yield
    except (AuthlibBaseError, JoseError, ValueError, RecursionError) as error:
        raise Unauthorized(f"the OIDC token is refused: {error!s:.300}") from None
    except httpx2.HTTPError as error:
        log.error("the issuer %s failed: %r", issuer, error)
        raise _away(issuer) from None


def _away(issuer: str) -> Unavailable:
    return Unavailable(f"the issuer {issuer} gives no usable answer; the server's log says why")
