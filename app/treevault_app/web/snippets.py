"""Code for people to copy. Names go in as literals, whatever characters they hold."""

import json
import shlex

from fastapi import Request

from treevault_app.web.render import url
from treevault_schemas.checkpoints import Checkpoint


def load_snippet(request: Request, checkpoint: Checkpoint, path: str = "") -> str:
    arguments = _literal(checkpoint.ref) + (f", path={_literal(path)}" if path else "")
    return f"{_opening(request)}\n{'leaf' if path else 'tree'} = vault.load({arguments})"


def first_save_snippets(request: Request) -> dict[str, str]:
    saving = 'vault.save("demo", {"weights": [0.1, 0.2]}, step=0, metrics={"loss": 2.3})'
    address = _address(request)
    return {
        "From Python": f"{_opening(request)}\n{saving}",
        "From a file": f"treevault import model.safetensors demo --vault {shlex.quote(address)}",
        "With curl": (
            f"curl {shlex.quote(address + url('v1', 'runs', 'demo', 'checkpoints'))} \\\n"
            '  -H "Authorization: Bearer $TREEVAULT_TOKEN" \\\n'
            """  -H 'Content-Type: application/json' -d '{"weights": [0.1, 0.2]}'"""
        ),
    }


def _opening(request: Request) -> str:
    return f"import treevault\n\nvault = treevault.open({_literal(_address(request))})"


def _address(request: Request) -> str:
    return str(request.base_url).rstrip("/")


def _literal(text: str) -> str:
    """For printable text, JSON's spelling is Python's too, and has the double quotes."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)
