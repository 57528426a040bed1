"""The items of DCP's plans: written by each rank, and joined into a tree by the coordinator."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

from treevault.adapters.torch import dtensor, memory
from treevault.objects.adapters import framework_named
from treevault.saving.capture import write_tree
from treevault.saving.layouts import Held, lay_out
from treevault.transfer.parts import probes, store_parts
from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.manifest.content import Content, decode_content, dumps, encode_content
from treevault_schemas.manifest.parts import Box, encode_part
from treevault_schemas.tree.arrays import Array, Form, Sharded
from treevault_schemas.tree.nodes import DICT, LIST, Node, Tree
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.types import Description


def probes_of(items: Sequence[WriteItem], planner: Any) -> Iterator[Buffer]:
    def buffers(item: WriteItem) -> Iterator[Buffer]:
        tensor = planner.resolve_data(item).detach()
        if framework_named("torch").special(tensor) is None and type(tensor) is torch.Tensor:
            memory.check_memory(tensor)
            yield from memory.source(tensor).buffers

    tensors = [(item, item.tensor_data) for item in items if item.tensor_data]
    sizes = [data.chunk.sizes.numel() * data.properties.dtype.itemsize for _, data in tensors]
    return probes([Source(buffers(item)) for item, _ in tensors], sizes)


def write_items(writer: Writer, items: Sequence[WriteItem], planner: Any) -> Json:
    """Store the items, and return the report from which the coordinator commits them."""
    sharded: dict[str, Array] = {}
    boxes: dict[str, list[Box]] = {}
    shards: list[Array] = []
    split = [item for item in items if item.type is WriteItemType.SHARD]
    for item in sorted(split, key=lambda item: (item.index.fqn, tuple(item.index.offset or ()))):
        name, value = item.index.fqn, planner.state_dict[item.index.fqn]
        assert item.tensor_data is not None
        local = planner.resolve_data(item).detach()
        form = Form(framework_named("torch").form(local).dtype, tuple(local.shape), "torch")
        layout = dtensor.layout(value) if dtensor.is_dtensor_class(type(value)) else Sharded(())
        sharded[name] = Array(form._replace(shape=tuple(item.tensor_data.size)), layout)
        held, start = boxes.setdefault(name, []), tuple(item.tensor_data.chunk.offsets)
        if local.numel():
            held.append((start, form.shape))
            shards.append(writer.array(form, memory.source(local), start))
    whole: dict[str, Content] = {}
    for item in items:
        if item.type is not WriteItemType.SHARD:
            name = item.index.fqn
            value = planner.resolve_data(item) if item.tensor_data else planner.state_dict[name]
            whole[name] = write_tree(writer, value, name)
    writer.hand_over()
    types = {name: text for content in whole.values() for name, text in content.types.items()}
    trees = {name: content.tree for name, content in whole.items()}
    return [
        encode_content(Content(_dict(trees), types)),
        dumps(encode_content(Content(_dict(sharded)))),
        Held.of(boxes.values()),
        encode_part([chunk for shard in shards for chunk in shard.chunks()]),
        writer.findings(),
    ]


def join_items(
    writer: Writer, reports: Sequence[Json], paths: Mapping[str, Sequence[str | int]]
) -> Content:
    """Join the ranks' reports into one tree. The report of a rank without items is None."""
    by_name: dict[str, Tree] = {}
    types: dict[str, Description] = {}
    names_in: dict[bytes, Sequence[Any]] = {}  # Most ranks have shards of the same arrays.
    for whole, sharded, *_ in filter(None, reports):
        content = decode_content(whole)
        by_name |= zip(content.tree.keys, content.tree.children, strict=True)
        types |= content.types
        if sharded not in names_in:
            arrays = decode_content(json.loads(sharded), partial=True).tree
            by_name |= zip(arrays.keys, arrays.children, strict=True)
            names_in[sharded] = arrays.keys
    names = sorted({name for listed in names_in.values() for name in listed})

    def held_by(report: Json) -> Held:
        _, sharded, (choices, chosen), *_ = report or (None, b"", ([], []))
        own = dict(zip(names_in.get(sharded, ()), chosen, strict=True))
        return Held([*choices, ()], [own.get(name, len(choices)) for name in names])

    shapes = [(name, by_name[name].form.shape) for name in names]
    layouts, _ = lay_out(shapes, list(map(held_by, reports)))
    writer.hear([report[4] for report in reports if report])
    parts = [report[3] if report else encode_part([]) for report in reports]
    store_parts(writer, parts, [by_name[name] for name in names], layouts)
    root: dict[Any, Any] = {}
    for name, path in paths.items():
        level = root
        for key in path[:-1]:
            level = level.setdefault(key, {})
        level[path[-1]] = by_name[name]
    return Content(_nested(root), types)


def _dict(items: Mapping[str, Tree]) -> Node:
    return Node(DICT, list(items.values()), list(items))


def _nested(level: Any) -> Tree:
    """Turn DCP's paths into nodes: a string is a dict's key, and an int a list's index."""
    if type(level) is not dict:
        return level
    if level and all(type(key) is int for key in level):
        # DCP leaves out an empty dict, which in a list would move the items after it.
        return Node(LIST, [_nested(level.get(index, {})) for index in range(max(level) + 1)])
    return _dict({str(key): _nested(child) for key, child in level.items()})
