"""`python -m treevault_app.server` serves with the settings in TREEVAULT_* variables."""

import sys

from treevault_app.server.serve import serve
from treevault_schemas.errors import TreevaultError

if __name__ == "__main__":
    try:
        serve()
    except TreevaultError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
