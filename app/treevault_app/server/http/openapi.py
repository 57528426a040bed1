"""The parts of the OpenAPI document that FastAPI cannot infer: streamed bodies, errors, tokens."""

from typing import Any

from fastapi import FastAPI

from treevault.client import wire
from treevault.formats import FORMATS, LEAF_OUTPUTS
from treevault_schemas import api

DESCRIPTION = """\
Save a tree of arrays and scalars as JSON, msgpack, safetensors or npz, and get exactly that tree
back in any of them. Errors are RFC 9457 problem documents with a stable `code`.
"""
TAGS = [
    {"name": "checkpoints", "description": "Save, load, look into and delete."},
    {"name": "files", "description": "The files beside a tree, such as a config."},
    {"name": "runs", "description": "Lists, tags, retention, the trash and the history."},
    {"name": "types", "description": "Descriptions of the classes that bodies name."},
    {"name": "analysis", "description": "Questions answered without loading a checkpoint."},
    {"name": "operations", "description": "Health, metrics, verify and gc."},
    {"name": "service", "description": "Projects, quotas and tokens."},
    {"name": "client", "description": "What the Python client uses to move only missing chunks."},
]

BINARY = {"schema": {"type": "string", "format": "binary"}}
FRAMES = {"requestBody": {"required": True, "content": {wire.FRAMES: BINARY}}}

_TREE = {"$ref": "#/components/schemas/Tree"}
_WEIGHTS = {"$array": [[1, 2], [3, 4]], "dtype": "float32"}
_EXAMPLES = {
    "arrays": {
        "summary": "Scalars, a list, and arrays as numbers and as base64",
        "value": {
            "lr": 0.001,
            "layers": [64, 64],
            "w": _WEIGHTS,
            "b": {"$array": "AACAPwAAAEA=", "dtype": "float32", "shape": [2]},
        },
    },
    "nodes": {
        "summary": "A tuple, and a dict with keys that are not strings",
        "value": {
            "betas": {"$type": "builtins.tuple", "children": [0.9, 0.999]},
            "by_id": {"$type": "builtins.dict", "items": [[0, "int keys stay int"]]},
        },
    },
}
TREES = {format.media_type: BINARY for format in FORMATS.values()} | {
    "application/json": {"schema": _TREE, "examples": _EXAMPLES}
}
LEAVES = {output.media_type: BINARY for output in LEAF_OUTPUTS.values()}
FILE = {"application/octet-stream": BINARY}

_TREE_SCHEMAS: dict[str, Any] = {
    "Tree": {
        "description": "A scalar, a list, a dict, or a form with a key that starts with `$`.",
        "anyOf": [
            *({"type": scalar} for scalar in ("null", "boolean", "number", "string")),
            {"type": "array", "items": _TREE},
            {"$ref": "#/components/schemas/Array"},
            {"$ref": "#/components/schemas/Node"},
            {
                "title": "Dict",
                "type": "object",
                "propertyNames": {"pattern": "^([^$]|$)"},
                "additionalProperties": _TREE,
            },
            {
                "title": "Other form",
                "description": "A flat tree, a tie, descriptions, or a scalar that JSON lacks.",
                "type": "object",
                "minProperties": 1,
            },
        ],
    },
    "Array": {
        "type": "object",
        "required": ["$array", "dtype"],
        "properties": {
            "$array": {"description": "Nested numbers, or little-endian C-order bytes in base64."},
            "dtype": {"type": "string", "examples": ["float32", "bfloat16", "int64"]},
            "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
        },
        "examples": [_WEIGHTS],
    },
    "Node": {
        "description": "A container by its type name, with one of children, items and fields.",
        "type": "object",
        "required": ["$type"],
        "properties": {
            "$type": {"type": "string", "examples": ["builtins.tuple"]},
            "children": {"type": "array", "items": _TREE},
            "items": {"type": "array", "items": {"type": "array", "minItems": 2, "maxItems": 2}},
            "fields": {"type": "object", "additionalProperties": _TREE},
        },
    },
}


def downloads(description: str, content: dict[str, Any]) -> dict[int | str, dict[str, Any]]:
    """Describe the replies of a route that takes Range and If-None-Match."""
    return {
        200: {"description": description, "content": content},
        206: {"description": "The bytes that `Range` asks for.", "content": content},
        304: {"description": "The download still has the ETag in `If-None-Match`."},
    }


class Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        components = document["components"]
        components["schemas"] |= _TREE_SCHEMAS | {
            model.__name__: model.model_json_schema() for model in (api.Problem, api.Commit)
        }
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        # A server on loopback needs none.
        document["security"] = [{"token": []}, {}]
        return document
