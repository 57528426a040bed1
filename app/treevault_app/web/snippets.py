"""Code for people to copy. Each snippet runs by itself, and names go in only as literals."""

import json
import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from fastapi import Request

from treevault.exchange.models.conventions import MODULES
from treevault.exchange.models.file_names import ADAPTER_CONFIG, PIPELINE
from treevault_app.server.auth.authorize import base_path
from treevault_app.server.routes.files import folder_name
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.store import Manifest
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import Node, Tree

_PEFT_CLASSES = {
    "CAUSAL_LM": "AutoPeftModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoPeftModelForSeq2SeqLM",
    "SEQ_CLS": "AutoPeftModelForSequenceClassification",
    "TOKEN_CLS": "AutoPeftModelForTokenClassification",
    "QUESTION_ANS": "AutoPeftModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoPeftModelForFeatureExtraction",
}


def load_snippet(request: Request, manifest: Manifest, tree: Tree, path: str = "") -> str:
    """Load `tree`, the subtree at `path`, in a program that has none of its author's classes."""
    arguments, note = _literal(manifest.checkpoint.ref) + _path_argument(path), ""
    if type(tree) is not Array and manifest.content.types:
        arguments += ', unknown="opaque"'
        note = "# To get your own classes and functions back, pass a template as like= or into=.\n"
    name = "tree" if type(tree) is Node else "leaf"
    return f"import treevault\n\n{_opening(request)}\n{note}{name} = vault.load({arguments})"


def export_snippet(request: Request, checkpoint: Checkpoint, path: str) -> str:
    folder = "-".join([folder_name(checkpoint), *re.findall(r"\w+", path)])[:100]
    options = ["--vault", vault_address(request), *(["--path", path] if path else [])]
    places = [checkpoint.ref, f"{folder}/"]
    words = [*options, "--", *places] if checkpoint.run.startswith("-") else [*places, *options]
    return " ".join(["treevault export", *map(_shell_word, words)])


def from_pretrained_snippet(
    request: Request,
    checkpoint: Checkpoint,
    path: str,
    names: Collection[str],
    config: Mapping[str, Any],
) -> str | None:
    """Load the model with the library that its files are for, or give None if there is none."""
    if (loader := _loader(names, config)) is None:
        return None
    return (
        f"import tempfile\n\nimport {loader.partition('.')[0]}\nimport treevault\n\n"
        f"{_opening(request)}\n"
        "with tempfile.TemporaryDirectory() as folder:\n"
        f"    vault.export({_literal(checkpoint.ref)}, folder{_path_argument(path)})\n"
        f"    model = {loader}(folder)"
    )


def first_save_snippets(request: Request) -> dict[str, str]:
    """None of these names a step, so they can run in any order and more than once."""
    saving = 'vault.save("demo", {"weights": np.ones((64, 64))}, metrics={"loss": 2.3})'
    address = vault_address(request)
    return {
        "From Python": f"import numpy as np\nimport treevault\n\n{_opening(request)}\n{saving}",
        "From a file": (
            """python -c "import numpy as np; np.savez('demo.npz', weights=np.ones(4))"\n"""
            f"treevault import demo.npz demo --vault {shlex.quote(address)}"
        ),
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


def _loader(names: Collection[str], config: Mapping[str, Any]) -> str | None:
    """Name the call that loads a folder with these files. `config` is its main JSON file."""
    if MODULES in names:
        return "sentence_transformers.SentenceTransformer"
    if PIPELINE in names:
        return "diffusers.DiffusionPipeline.from_pretrained"
    if ADAPTER_CONFIG in names:
        kind = _PEFT_CLASSES.get(str(config.get("task_type")), "AutoPeftModel")
        return f"peft.{kind}.from_pretrained"
    # A class name comes from a stored file and goes into code, so it must be one identifier.
    match config:
        case {"_diffusers_version": _, "_class_name": str(kind)} if kind.isidentifier():
            return f"diffusers.{kind}.from_pretrained"
        case {"auto_map": _}:  # The model brings its own code, which only its user can trust.
            return None
        case {"architectures": [str(kind), *_]} if kind.isidentifier():
            return f"transformers.{kind}.from_pretrained"
        case {"model_type": _}:
            return "transformers.AutoModel.from_pretrained"
    return None


def _opening(request: Request) -> str:
    return f"vault = treevault.open({_literal(vault_address(request))})"


def _path_argument(path: str) -> str:
    return f", path={_literal(path)}" if path else ""


def _shell_word(text: str) -> str:
    """Quote text for a shell. A plain path is easier to read in double quotes."""
    is_plain_path = "'" in text and re.fullmatch(r"[\w\[\]'./-]+", text)
    return f'"{text}"' if is_plain_path else shlex.quote(text)


def _literal(text: str) -> str:
    """Quote text for Python. JSON's spelling is valid for printable text, and has double quotes."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)
