"""The container's health check, for an image that has no curl. It exits with 0 if all is well."""

import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

from treevault_app.server.settings import read_settings


def is_healthy(port: int, tls: bool) -> bool:
    # The certificate names the public host, not loopback, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = (
        HTTPSConnection("127.0.0.1", port, timeout=8, context=context)
        if tls
        else HTTPConnection("127.0.0.1", port, timeout=8)
    )
    connection.request("GET", "/healthz")
    return connection.getresponse().status == 200


if __name__ == "__main__":
    settings = read_settings()
    sys.exit(not is_healthy(settings.port, bool(settings.ssl_certfile)))
