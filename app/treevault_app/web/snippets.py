"""Code for people to copy. Each piece runs alone, and names go in as literals."""

import json
import shlex

from fastapi import Request

from treevault_app.server.auth.authorize import base_path
from treevault_schemas.runs.checkpoints import Checkpoint


def load_snippet(request: Request, checkpoint: Checkpoint, path: str = "") -> str:
    arguments = _literal(checkpoint.ref) + (f", path={_literal(path)}" if path else "")
    return f"{_opening(request)}\n{'leaf' if path else 'tree'} = vault.load({arguments})"


def first_save_snippets(request: Request) -> dict[str, str]:
    saving = 'vault.save("demo", {"weights": np.ones((64, 64))}, step=0, metrics={"loss": 2.3})'
    address = vault_address(request)
    return {
        "From Python": f"import numpy as np\n{_opening(request)}\n{saving}",
        "From a file": f"treevault import model.safetensors demo --vault {shlex.quote(address)}",
        "With curl": (
            f"curl {shlex.quote(address + '/v1/runs/demo/checkpoints')} \\\n"
            '  -H "Authorization: Bearer $TREEVAULT_TOKEN" \\\n'
            "  -H 'Content-Type: application/json' \\\n"
            """  -d '{"weights": {"$array": [0.1, 0.2], "dtype": "float32"}}'"""
        ),
    }


def vault_address(request: Request) -> str:
    """Give the address that the visitor used, so that a token never leaves HTTPS for HTTP."""
    scheme, host = (
        request.headers.get(f"x-forwarded-{name}", "").partition(",")[0].strip()
        for name in ("proto", "host")
    )
    return f"{scheme or request.url.scheme}://{host or request.url.netloc}{base_path(request)}"


def _opening(request: Request) -> str:
    return f"import treevault\n\nvault = treevault.open({_literal(vault_address(request))})"


def _literal(text: str) -> str:
    """For printable text, JSON's spelling is Python's too, and has the double quotes."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)
