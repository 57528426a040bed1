"""The second round of a group's save: rank 0 joins what the ranks have stored into one content."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from treevault.saving.assignment import Plan
from treevault.saving.union import DISAGREE, Union
from treevault.transfer.write_parts import attach_parts
from treevault_schemas.chunks.reading import Fetch
from treevault_schemas.errors import TreeMismatch
from treevault_schemas.manifest.content import Content, decode_content
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import LIST, Node
from treevault_schemas.tree.paths import walk
from treevault_schemas.tree.scalars import Json

_NONE = Node(LIST, [])


class Report(NamedTuple):
    """What one rank has stored, as JSON."""

    common: str
    """The manifest of its tree without per-rank items, and without chunks for sharded arrays and
    buffers. As text, since most ranks have the same, which is then decoded only once."""
    own: Json
    """The manifest of a pair: the rank's per-rank items, and the buffers that it stored."""
    part: Json
    """Its part of the manifest, which lists the chunks of its shards, from `write_part`."""
    twins: list[str]
    """The digest of each of its shards that another rank may hold too."""
    findings: Json


def merge(plan: Plan, reported: Iterable[Json], fetch: Fetch) -> tuple[Content, list[Json]]:
    """Return the union of the ranks' trees, and their findings for the store."""
    reports = [Report(*fields) for fields in reported]
    firsts: dict[str, int] = {}
    for rank, report in enumerate(reports):
        firsts.setdefault(report.common, rank)
    contents = {rank: _decode(json.loads(text), rank) for text, rank in firsts.items()}
    types = {name: kind for own in contents.values() for name, kind in own.types.items()}
    union = Union(types, set(plan.per_rank))
    for rank, content in contents.items():
        for name in (name for name, kind in content.types.items() if types[name] != kind):
            union.faults.setdefault("", f"rank {rank} has another definition of {name}")
    tree = union.join([(rank, content.tree) for rank, content in contents.items()])
    faults = union.faults | _unequal_twins(plan, reports)
    if faults:
        raise TreeMismatch.at_each(DISAGREE, list(faults.items()))

    places, buffers, by_rank = dict(walk(tree)), [], {}
    for rank, report in enumerate(reports):
        items, stored = _decode(report.own, rank).tree.children if report.own else (_NONE, _NONE)
        buffers.append(stored.children)
        for path, item in zip(plan.per_rank, items.children, strict=True):
            places[path].children.append(item)
    for path, holders in plan.buffers.items():
        array, values = places[path], {r: buffers[at][i].data for r, (at, i) in holders.items()}
        array.data = values[min(values)]
        if len(set(holders.values())) > 1:
            each = (values.get(rank, array.data) for rank in range(len(reports)))
            by_rank[array] = [Array(array.form, data) for data in each]
    parts = [report.part for report in reports]
    attach_parts(parts, fetch, [places[path] for path in plan.sharded], plan.layouts)
    content = replace(contents[0], tree=tree, types=types, by_rank=by_rank)
    return content, [report.findings for report in reports]


def _decode(manifest: Json, rank: int) -> Content:
    """Decode one rank's manifest. Its arrays share no memory with those of other ranks."""
    content = decode_content(manifest, partial=True)
    for array in content.arrays:
        if array.form.memory is not None:
            array.form = array.form._replace(memory=(rank << 32) + array.form.memory)
    return content


def _unequal_twins(plan: Plan, reports: list[Report]) -> dict[str, str]:
    digests: dict[tuple[int, int], str] = {}
    faults: dict[str, str] = {}
    for rank, (twins, report) in enumerate(zip(plan.twins, reports, strict=True)):
        shards = [(number, place) for number, roles in twins.items() for place, _ in roles]
        for (number, place), digest in zip(shards, report.twins, strict=True):
            if digests.setdefault((number, place), digest) != digest:
                start = list(plan.layouts[number].boxes[place][0])
                cause = (
                    f"rank {rank}'s replica of the shard at {start} has other values than the "
                    "first; synchronise the replicas, or save their local parts in PerRank"
                )
                faults.setdefault(plan.sharded[number], cause)
    return faults
