"""Known ways for weights not to fit a config, checked where its library cannot be asked."""

import re
from collections.abc import Iterator
from typing import Any

Shapes = dict[str, tuple[int, ...]]
Faults = list[tuple[str, str]]
"""Names of tensors or of settings, each with what is wrong with it."""

EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|shared)\.")

_REPARAMETRIZED = re.compile(r"\.(weight_orig|bias_orig|weight_v)$|\.parametrizations\.")
_SEQUENTIAL = re.compile(r"((?:^|.*\.)(?:lm_head|score|mlp|self_attn|\w+_proj)\.)(\d+)\.")
_BLOCK = re.compile(r"((?:[^.\d][^.]*\.)*?(?:layers?|h|blocks?))\.(\d{1,9})\.")
_QUANTIZED = re.compile(r"absmax|SCB|qweight|scale|quant|qdata|packed|codes|W_q|_blocks$")
_OWN_WAYS = ("dory", "efficientnet", "kyutai_speech_to_text", "molmo2_text", "moshi")
"""Families whose configs count layers or tokens in another way."""
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def known_misfits(shapes: Shapes, config: dict[str, Any]) -> Faults:
    """List what is certain to be wrong. Weights that pass may still lack a tensor.

    >>> known_misfits({"h.0.weight": (2, 2)}, {"n_layer": 2})
    [('h', 'it has 1 of these blocks, and the config has n_layer=2')]
    """
    faults = [*_wrapped(shapes), *_quantization(shapes, config)]
    if config.get("model_type") in _OWN_WAYS:
        return faults
    return [*faults, *_depth(shapes, config), *_vocabulary(shapes, config)]


def layer_counts(config: dict[str, Any]) -> list[int]:
    """List the numbers of layers in a config and in the configs of its parts."""
    counts = [n for key, n in config.items() if type(n) is int and re.search("layers?$", key)]
    return counts + [
        n for part in config.values() if type(part) is dict for n in layer_counts(part)
    ]


def _wrapped(shapes: Shapes) -> Iterator[tuple[str, str]]:
    indexed = [found for found in map(_SEQUENTIAL.match, shapes) if found]
    longer = {found[1] for found in indexed if found[2] != "0"}
    for found in indexed:
        if found[1] not in longer and ".merger." not in found[1]:
            yield found.string, "its module is wrapped in a Sequential"
    for name, shape in shapes.items():
        # Models of audio have a weight norm of their own, on convolutions.
        if _REPARAMETRIZED.search(name) and (len(shape) == 2 or name.endswith("_orig")):
            yield name, "it is pruned or reparametrized"


def _quantization(shapes: Shapes, config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if not config.get("quantization_config"):
        for name in filter(re.compile(r"\.(absmax|SCB|qweight)$").search, shapes):
            yield name, "it is quantized, and the config has no quantization_config"
    elif not any(map(_QUANTIZED.search, shapes)):
        yield "quantization_config", "the config has one, and these weights are not quantized"


def _depth(shapes: Shapes, config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    stacks: dict[str, set[int]] = {}
    for found in filter(None, map(_BLOCK.match, shapes)):
        stacks.setdefault(found[1], set()).add(int(found[2]))
    key = next((key for key in _DEPTH_KEYS if type(config.get(key)) is int), None)
    if key is None or len(stacks) != 1:
        return
    [(stack, numbers)] = stacks.items()
    # Layers that predict further tokens are stored as the last of the stack.
    further = config.get("num_nextn_predict_layers")
    depths = {*layer_counts(config), config[key] + (further if type(further) is int else 0)}
    if max(numbers) + 1 != len(numbers) or len(numbers) not in depths:
        yield (
            stack,
            f"it has {len(numbers)} of these blocks, and the config has {key}={config[key]}",
        )


def _vocabulary(shapes: Shapes, config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    size = (text if type(text := config.get("text_config")) is dict else config).get("vocab_size")
    tables = {name: s[0] for name, s in shapes.items() if len(s) == 2 and EMBEDDING.search(name)}
    if type(size) is not int or len(tables) != 1:
        return
    [(name, rows)] = tables.items()
    if rows != size:
        yield name, f"it has {rows} rows, and the config has vocab_size={size}"
    elif (
        config.get("tie_word_embeddings") is False
        and re.search("ForCausalLM|LMHeadModel", str(config.get("architectures")))
        and not any(other != name and s[:1] == (size,) for other, s in shapes.items())
    ):
        yield "lm_head.weight", "absent, so from_pretrained would make it random"
