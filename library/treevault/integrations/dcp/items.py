"""The items of DCP's plans: written by each rank, and joined into a tree by the coordinator."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

from treevault.adapters.torch import dtensor, memory
from treevault.exchange.pickles.dcp_reader import nested
from treevault.objects.adapters import framework_named
from treevault.saving.capture import write_tree
from treevault.saving.shard_owners import Held, lay_out
from treevault.transfer.write_parts import attach_parts, write_part
from treevault.transfer.writer import Writer
from treevault_schemas.manifest.content import Content, decode_content, dumps, encode_content
from treevault_schemas.manifest.parts import Box
from treevault_schemas.tree.arrays import Array, Form, Sharded
from treevault_schemas.tree.nodes import DICT, Node, Tree
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.types import Description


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
    part = write_part(writer, shards)
    writer.hand_over()
    types = {name: text for content in whole.values() for name, text in content.types.items()}
    trees = {name: content.tree for name, content in whole.items()}
    return [
        encode_content(Content(_dict(trees), types)),
        dumps(encode_content(Content(_dict(sharded)))),
        Held.of(boxes.values()),
        part,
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

    places = {name: number for number, name in enumerate(names)}
    numbers = {text: tuple(map(places.__getitem__, own)) for text, own in names_in.items()}
    held = [(numbers[r[1]], Held(*r[2])) if r else ((), Held((), ())) for r in reports]
    layouts, _ = lay_out([(name, by_name[name].form.shape) for name in names], held)
    writer.hear([report[4] for report in reports if report])
    parts = [report[3] if report else write_part(writer, []) for report in reports]
    attach_parts(parts, writer.store.fetch, [by_name[name] for name in names], layouts)
    return Content(nested({name: by_name[name] for name in paths}, paths), types)


def _dict(items: Mapping[str, Tree]) -> Node:
    return Node(DICT, list(items.values()), list(items))
