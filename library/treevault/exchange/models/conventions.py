"""A training loop's state dict and files, turned into the folder that their library would save."""

import json
import posixpath
import re
from collections import Counter
from typing import Any

from treevault.exchange.models.file_names import (
    ADAPTER_CONFIG,
    CONFIG,
    PIPELINE,
    joined_name,
    parse_config,
    safetensors_name,
    usual_name,
    without_variant,
)
from treevault.exchange.models.known_misfits import known_misfits
from treevault.exchange.models.library_check import Verdict, ask_library
from treevault.exchange.models.peft import adapter_files, has_adapter
from treevault.exchange.models.tensor_names import (
    AS_A_FILE,
    Tensors,
    family_of,
    for_config,
    shapes_of,
    unwrapped,
)
from treevault.transfer.reader import Reader
from treevault_schemas.errors import Unsupported
from treevault_schemas.json.strict import parse_json
from treevault_schemas.limits import MiB
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import form_of

MODULES = "modules.json"
"""The file in which sentence-transformers lists a model's modules, each with its folder."""

_LARGEST_CONFIG = 16 * MiB
_ENCODER = re.compile(r"^(auto_)?model\.")
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")
_CONVERTED = re.compile(
    r"(onnx|openvino|original|coreml|metal)/.*"
    r"|(consolidated|tf_model|(diffusion_)?flax_model|rust_model|openvino_model)[^/]*"
    r"|[^/]*\.(onnx|onnx_data|onnx\.data|gguf|tflite|mlmodel)"
)
"""The names under which a model's folder holds the same weights again, for other runtimes."""
_WEIGHTS = re.compile(r"[^/]*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|npz)")
_SMALLEST_COPY = 8
"""A copy of a model, even a quantized one, has at least one part in this many of its bytes."""


class Companions(dict[str, Array | bytes]):
    """The stored files that go out beside the weights, by name."""

    def __init__(self, reader: Reader, files: dict[str, Array | bytes]) -> None:
        super().__init__(files)
        self._reader = reader

    def size(self, name: str) -> int:
        return len(file) if isinstance(file := self[name], bytes) else file.form.nbytes

    def text(self, name: str) -> bytes:
        """Read a config. One that is absent, or too large to be a config, gives no bytes."""
        if name not in self or self.size(name) > _LARGEST_CONFIG:
            return b""
        return (
            file if isinstance(file := self[name], bytes) else b"".join(self._reader.stream(file))
        )

    def config(self, name: str) -> dict[str, Any] | None:
        return parse_config(self.text(name)) if name in self else None

    def rewrite(self, name: str, config: dict[str, Any]) -> None:
        self[name] = f"{json.dumps(config, indent=2)}\n".encode()

    def weights_name(self) -> str:
        """Name the file in which the library that wrote these files looks for the weights."""
        if PIPELINE in self:
            raise Unsupported(
                f"{self._reader.checkpoint.ref} has a pipeline's files, so its weights need a "
                "place: save with meta={'weights_file': 'unet/diffusion_pytorch_model.safetensors'}"
            )
        return usual_name(self, self.config(CONFIG) or {})


def as_model(
    tensors: Tensors, name: str | None, files: Companions, path: str, for_user: bool
) -> dict[str, Tensors]:
    """Divide a state dict among files of weights, and make `files` agree with those weights.

    `name` is the file that the checkpoint asks for, if any.
    """
    tensors = unwrapped(tensors)
    in_modules = _by_module(tensors, files.text(MODULES), path)
    has_config = any(posixpath.basename(other) == ADAPTER_CONFIG for other in files)
    if has_adapter(tensors, (files.config(ADAPTER_CONFIG) or {}) if has_config else None):
        weights = adapter_files(tensors, files.config, path, for_user)
        _drop(files, [other for other in files if without_variant(other) in weights])
        return weights
    if ADAPTER_CONFIG in files:
        if CONFIG not in files:
            raise Unsupported.at(
                path,
                f"the checkpoint has {ADAPTER_CONFIG}, but these weights have no adapter. If they "
                f"are merged, add the model's {CONFIG} with add_files",
            )
        # Given an adapter's config, from_pretrained would load the base and not the merged weights.
        _drop(files, [other for other in files if other.startswith("adapter_")])
    name = name or files.weights_name()
    config = files.config(posixpath.join(posixpath.dirname(name), CONFIG)) or {}
    try:
        weights = in_modules or {name: for_config(tensors, config, path)}
    except Unsupported:  # The library also knows the names that its older releases used.
        verdict = ask_library(shapes_of(tensors), config) if for_user else None
        if verdict is None or verdict.faults:
            raise
        weights = {name: tensors}
    _drop(
        files, [other for other in files if without_variant(other) in map(without_variant, weights)]
    )
    for file, held in weights.items():
        _check_fit(files, file, held, for_user)
        _drop_copies(files, file, held)
        match_dtype(files, file, held)
    return weights


def match_dtype(files: Companions, name: str, tensors: Tensors) -> None:
    """Make the config beside these weights name a dtype that holds them all without rounding."""
    name = posixpath.join(posixpath.dirname(name), CONFIG)
    config = files.config(name) or {}
    forms = filter(None, map(form_of, tensors.values()))
    dtypes = sorted({form.dtype for form in forms if form.shape and form.dtype in _MODEL_DTYPES})
    # The scales of a quantized model are wider than the dtype that it computes in.
    if not dtypes or (dtypes[1:] and "quantization_config" in config):
        return
    widest = dtypes[-1] if len(dtypes) == 1 or "float64" in dtypes else "float32"

    def corrected(level: dict[str, Any]) -> dict[str, Any]:
        inner = {k: corrected(v) for k, v in level.items() if type(v) is dict and "model_type" in v}
        keys = [key for key in ("dtype", "torch_dtype") if level.get(key)]
        # Without a dtype, transformers casts all weights to that of the first one.
        keys = keys or ["dtype", "torch_dtype"] * bool(dtypes[1:] and "model_type" in level)
        return level | inner | dict.fromkeys(keys, widest)

    if (changed := corrected(config)) != config:
        files.rewrite(name, changed)


def _check_fit(files: Companions, file: str, tensors: Tensors, for_user: bool) -> None:
    """Refuse weights of which `from_pretrained` would ignore one, or make one random."""
    name = posixpath.join(posixpath.dirname(file), CONFIG)
    config, shapes = files.config(name) or {}, shapes_of(tensors)
    if family_of(config) is None:
        return
    verdict = ask_library(shapes, config) if for_user else None
    faults, classes = verdict or Verdict(known_misfits(shapes, config))
    if faults:
        error = Unsupported.at_each(f"these weights differ from the model of {name}", faults)
        raise Unsupported(
            f"{error}\nUndo any pruning, weight norm or wrapping of modules before the save, and "
            f"store the model's current config, with its class in 'architectures'. {AS_A_FILE}"
        )
    if classes:  # A model's config names the class that it was loaded from, until it is saved.
        files.rewrite(name, config | {"architectures": classes if len(classes) == 1 else None})


def _drop(files: Companions, names: list[str]) -> None:
    for name in names:
        del files[name]


def _drop_copies(files: Companions, name: str, tensors: Tensors) -> None:
    """Leave out the base model's weights in other formats, since they are not the tuned ones."""
    size = sum(form.nbytes for form in map(form_of, tensors.values()) if form)
    for folder in {"", name[: name.rfind("/") + 1]}:
        near = {other: other.removeprefix(folder) for other in files if other.startswith(folder)}
        _drop(files, [other for other, short in near.items() if _CONVERTED.fullmatch(short)])
        sizes: Counter[str] = Counter()
        for other, short in near.items():
            # A module's own file is in its own folder, and the model at the top is no copy of it.
            is_main = without_variant(other) == "model.safetensors" and "/" in name
            if other in files and _WEIGHTS.fullmatch(short) and not is_main:
                sizes[safetensors_name(other) or joined_name(other)] += files.size(other)
        for other, held in sizes.items():
            if held * _SMALLEST_COPY >= size > 0 and not (MODULES in files and "/" in name):
                raise Unsupported(
                    f"cannot tell whether the file {other} is a copy of the weights from before "
                    "the training. Leave it out with exclude_files=, or store it in a subfolder"
                )


def _by_module(tensors: Tensors, listing: bytes, path: str) -> dict[str, Tensors]:
    """Split a SentenceTransformer's state dict into each module's file. Any other gives none."""
    listed = parse_json(listing, MODULES) if listing else None
    modules = (
        {str(m.get("name")): m for m in listed if type(m) is dict} if type(listed) is list else {}
    )
    if not all(key.partition(".")[0] in modules for key in tensors):
        return {}
    files: dict[str, Tensors] = {}
    for key, leaf in tensors.items():
        name, _, inner = key.partition(".")
        kind = str(modules[name].get("type"))
        if kind.endswith((".Router", ".Asym")) or ".base_layer." in key:
            raise Unsupported.at(
                path,
                "a SentenceTransformer with a Router or an adapter has to write its own folder: "
                "call model.save(folder), and import that",
            )
        file = posixpath.join(str(modules[name].get("path", "")), "model.safetensors")
        wraps_a_model = kind.endswith(("Transformer", ".CLIPModel"))
        files.setdefault(file, {})[_ENCODER.sub("", inner) if wraps_a_model else inner] = leaf
    return files
