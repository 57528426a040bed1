"""Connecting to each cloud's object store, with the credentials that its own tools would use."""

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from botocore.session import Session
from obstore.exceptions import GenericError
from obstore.store import AzureStore, GCSStore, S3Store

from treevault_schemas.errors import Forbidden, RepositoryError

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config, S3Credential

Connection = S3Store | GCSStore | AzureStore

# botocore renews temporary credentials when they have 15 minutes left, so these cannot run out.
_ASK_AGAIN = timedelta(minutes=10)
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def _amazon(
    bucket: str, client: "ClientConfig", region: str | None = None, **options: Any
) -> Connection:
    """Ask botocore for the endpoint, region and credentials, since obstore reads no profiles."""
    try:
        session = Session()
        region = region or os.environ.get("AWS_REGION") or session.get_config_variable("region")
        config: S3Config = {"region": region} if region else {}
        if endpoint := _amazon_endpoint(region, _amazon_variables(), repr(session.full_config)):
            config["endpoint"] = endpoint
        if bundle := session.get_config_variable("ca_bundle"):
            client = client | {"root_certificate": Path(bundle).expanduser().read_bytes()}
        if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() not in ("true", "1"):
            options["credential_provider"] = partial(_amazon_credential, session)
    except (BotoCoreError, ValueError) as error:
        raise RepositoryError(f"the AWS settings cannot be used: {error}") from None
    client = client | _plain_http(config.get("endpoint") or os.environ.get("AWS_ENDPOINT"))
    if provider := options.get("credential_provider"):
        provider()  # From inside obstore, a failure would look like an outage.
    return S3Store(bucket, config=config, client_options=client, **options)


def amazon_put_url(
    bucket: str, key: str, size: int, seconds: int, region: str | None = None
) -> str | None:
    """Sign a PUT with its size and its condition. obstore would sign only the host."""
    put = {"Bucket": bucket, "Key": key, "ContentLength": size, "IfNoneMatch": "*"}
    with suppress(BotoCoreError):
        client = _amazon_client("s3v4", region, _amazon_variables())
        return str(client.generate_presigned_url("put_object", put, seconds))
    return None


def amazon_region(bucket: str) -> str | None:
    """Ask S3 where the bucket is. Its reply says so in a header, even when it is a refusal."""
    try:
        reply = _amazon_client(UNSIGNED, None, _amazon_variables()).head_bucket(Bucket=bucket)
    except ClientError as error:
        reply = error.response
    except BotoCoreError:
        return None
    return reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or None


def _amazon_variables() -> frozenset[tuple[str, str]]:
    return frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))


@lru_cache(4)
def _amazon_client(signature: object, region: str | None, variables: object) -> Any:
    config = Config(signature_version=signature, read_timeout=10, retries={"max_attempts": 0})
    region, endpoint = region or os.environ.get("AWS_REGION"), os.environ.get("AWS_ENDPOINT")
    return Session().create_client("s3", region, endpoint_url=endpoint, config=config)


@lru_cache(1)
def _amazon_endpoint(region: str | None, *settings: object) -> str | None:
    """Return the endpoint if one is configured. Asking is slow, and each project of a server does.

    The answer is kept until the `settings` change.
    """
    session = Session()
    configured, usual = (
        session.create_client(
            "s3",
            region,
            config=Config(signature_version=UNSIGNED, ignore_configured_endpoint_urls=ignore),
        ).meta.endpoint_url
        for ignore in (None, True)
    )
    return configured if configured != usual else None


def _amazon_credential(session: Session) -> "S3Credential":
    try:
        if (credentials := session.get_credentials()) is None:
            raise NoCredentialsError
        frozen = credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise Forbidden(
            f"no AWS credentials: {error}. Set AWS_PROFILE, "
            "or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        ) from None
    return {
        "access_key_id": frozen.access_key,
        "secret_access_key": frozen.secret_key,
        "token": frozen.token,
        "expires_at": datetime.now(UTC) + _ASK_AGAIN,
    }


def _google(bucket: str, client: "ClientConfig", **options: Any) -> Connection:
    client = client | _plain_http(os.environ.get("GOOGLE_BASE_URL"))
    try:
        return GCSStore(bucket, client_options=client, **options)
    except GenericError as error:
        if "unknown variant" not in str(error):
            raise
    # obstore cannot read federated or impersonated credentials. google-auth finds the same file.
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from google.auth.exceptions import GoogleAuthError
    from obstore.auth.google import GoogleCredentialProvider

    try:
        # Given the scopes, `default` would also look up a project, which needs another permission.
        credentials = with_scopes_if_required(google.auth.default()[0], [_GOOGLE_SCOPE])  # type: ignore[no-untyped-call]
    except GoogleAuthError as error:
        raise Forbidden(f"no Google credentials: {error}") from None
    provider = GoogleCredentialProvider(credentials)
    return GCSStore(bucket, client_options=client, credential_provider=provider, **options)


def _azure(bucket: str, client: "ClientConfig", **options: Any) -> Connection:
    endpoint = os.environ.get("AZURE_STORAGE_ENDPOINT") or os.environ.get("AZURE_ENDPOINT")
    return AzureStore(bucket, client_options=client | _plain_http(endpoint), **options)


def _plain_http(endpoint: str | None) -> "ClientConfig":
    """Do without TLS only where the user's own endpoint asks for that."""
    return {"allow_http": True} if (endpoint or "").startswith("http://") else {}


CLOUDS: dict[str, Callable[..., Connection]] = {"s3": _amazon, "gs": _google, "az": _azure}
