"""What the ranks of a job have written, joined into one content, if they agree."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from treevault_schemas.errors import TreeMismatch
from treevault_schemas.manifest.content import Content, decode_content, dumps, encode_content
from treevault_schemas.manifest.parts import Layout
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import LIST, Node, Tree
from treevault_schemas.tree.paths import entry, select
from treevault_schemas.tree.scalars import Json, encode_scalar, show

DISAGREE = "nothing was saved: the ranks disagree"
_HINT = "; wrap state that is meant to differ in treevault.PerRank"


@dataclass
class Written:
    """What one rank has stored."""

    content: Content
    """Its tree, in which an array that spans processes has no shards."""
    part: tuple[str, str]
    """The text and the digest of the part that lists those shards' chunks."""
    twins: list[tuple[int, int, str]] = field(default_factory=list)
    """The array, place and digest of each shard that another rank may hold too."""
    findings: Json = None


def encode_written(written: Written, per_rank: Sequence[str]) -> Json:
    """Encode a rank's report. Its per-rank items go apart, so the rest is equal on most ranks."""
    content, lists = written.content, [select(written.content.tree, path) for path in per_rank]
    own = Content(Node(LIST, [node.children.pop() for node in lists]), content.types)
    common = dumps(encode_content(content)).decode()
    own_json = encode_content(own) if lists else None
    return [common, own_json, written.part, written.twins, written.findings]


def merge(
    first: Written,
    others: Iterable[Json],
    per_rank: Sequence[str],
    spread: Sequence[tuple[str, Layout]],
) -> tuple[Content, list[tuple[str, str]], list[Json]]:
    """Join rank 0's report with the others' encoded ones. Returns content, parts and findings.

    `per_rank` has the paths of the lists that get an item from each rank, and `spread` the path and
    the layout of each array that spans processes.
    """
    content, parts, findings = first.content, [first.part], []
    merger, compared = _Merger(content, set(per_rank)), set()
    lists = [select(content.tree, path) for path in per_rank]
    digests = {(number, place): digest for number, place, digest in first.twins}
    for rank, (common, own, part, twins, found) in enumerate(others, 1):
        if common not in compared:
            compared.add(common)
            merger.compare(decode_content(json.loads(common), partial=True), rank)
        for node, item in zip(lists, _own_items(own, rank), strict=True):
            node.children.append(item)
        for number, place, digest in twins:
            if digests.setdefault((number, place), digest) != digest:
                path, layout = spread[number]
                start = list(layout.boxes[place][0])
                merger.faults.setdefault(
                    path, f"rank {rank} has other values for the shard at {start}"
                )
        parts.append(part)
        findings.append(found)
    if merger.faults:
        raise TreeMismatch.at_each(DISAGREE, list(merger.faults.items()))
    return replace(content, types=merger.types), parts, findings


def _own_items(own: Json, rank: int) -> list[Tree]:
    """Decode a rank's per-rank items. Their arrays share no memory with those of other ranks."""
    if not own:
        return []
    content = decode_content(own)
    for array in content.arrays:
        if array.form.memory is not None:
            array.form = array.form._replace(memory=(rank << 32) + array.form.memory)
    return list(content.tree.children)


class _Merger:
    """Compares each rank's tree with rank 0's, and collects the types that they describe."""

    def __init__(self, first: Content, per_rank: set[str]) -> None:
        self._first, self._per_rank = first, per_rank
        self.types = dict(first.types)
        self.faults: dict[str, str] = {}

    def compare(self, content: Content, rank: int) -> None:
        for name, description in content.types.items():
            if self.types.setdefault(name, description) != description:
                self.faults.setdefault("", f"rank {rank} has another definition of {name}")
        self._compare(self._first.tree, content.tree, "", rank)

    def _compare(self, ours: Tree, theirs: Tree, path: str, rank: int) -> None:
        if type(ours) is Node and type(theirs) is Node:
            if path not in self._per_rank:
                self._compare_nodes(ours, theirs, path, rank)
        elif type(ours) is Array and type(theirs) is Array and ours.form[:2] == theirs.form[:2]:
            if not ours.same_bytes(theirs):
                cause = f"its values differ between rank 0 and rank {rank}{_HINT}"
                self.faults.setdefault(path, cause)
        elif {type(ours), type(theirs)} & {Node, Array} or repr(encode_scalar(ours)) != repr(
            encode_scalar(theirs)
        ):
            self.faults.setdefault(
                path, f"rank 0 has {_shown(ours)}, rank {rank} has {_shown(theirs)}{_HINT}"
            )

    def _compare_nodes(self, ours: Node, theirs: Node, path: str, rank: int) -> None:
        entries = [entry(ours, index) for index in range(len(ours.children))]
        others = {entry(theirs, index): child for index, child in enumerate(theirs.children)}
        if (ours.type, ours.context) != (theirs.type, theirs.context):
            self.faults.setdefault(
                path, f"rank 0 has {_shown(ours)}, rank {rank} has {_shown(theirs)}"
            )
        for text, child in zip(entries, ours.children, strict=True):
            if text in others:
                self._compare(child, others.pop(text), path + text, rank)
            else:
                self.faults.setdefault(path + text, f"rank 0 has it, rank {rank} does not")
        for text in others:
            self.faults.setdefault(path + text, f"rank {rank} has it, rank 0 does not")


def _shown(tree: Tree) -> str:
    if type(tree) is Node:
        return f"a {tree.type}" + (f" {tree.context!s:.80}" if tree.context else "")
    return str(tree.form) if type(tree) is Array else f"{show(tree):.80}"
