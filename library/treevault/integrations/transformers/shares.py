"""One checkpoint folder on its way into the vault or out of it, with each process moving a share.

A process moves the files that carry its rank in their name: its random state and its DeepSpeed
partition. The tensors in FSDP's subfolders are dealt out among all. The first process has the rest.
"""

import re
import uuid
import zlib
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from treevault.exchange.exporting import folder_plan
from treevault.exchange.importing import commit_imported
from treevault.exchange.models.read_folder import read_folder
from treevault.exchange.pickles import dcp_writer
from treevault.exchange.pickles.dcp_reader import is_dcp, read_dcp
from treevault.exchange.pickles.torch_file import read_torch, store_torch
from treevault.exchange.staging import staged_folder
from treevault.exchange.step_folders import stamp_of
from treevault.exchange.trainer import UNFINISHED_MARK
from treevault.integrations.transformers.processes import on_each, on_each_disk, on_first
from treevault.objects.state_dicts import saved_items
from treevault.transfer.files import files_under, list_files
from treevault.transfer.reader import Reader
from treevault.transfer.writer import Writer
from treevault.vault import Vault
from treevault_schemas.manifest.content import Content, decode_content, encode_content
from treevault_schemas.runs.checkpoints import Checkpoint, Commit, as_ref
from treevault_schemas.tree.nodes import DICT, Node, Tree
from treevault_schemas.tree.scalars import Json

_OF_A_RANK = re.compile(r"rng_state_(\d+)\.pth|global_step\d+/\w*zero_pp_rank_(\d+)_\w+\.pt")


def _rank_in(name: str) -> int | None:
    found = _OF_A_RANK.fullmatch(name)
    return int(found[1] or found[2]) if found else None


def import_shares(
    vault: Vault, folder: Path, commit: Commit, files: dict[str, bytes], args: TrainingArguments
) -> Checkpoint:
    """Save the folder as `import_file` would. All processes call this, each with its own disk."""
    rank, size, owners = int(args.process_index), int(args.world_size), _owners(folder, args)
    upload, subfolders = on_first(
        lambda: (uuid.uuid4().hex, [entry.name for entry in folder.iterdir() if is_dcp(entry)])
    )

    def is_mine(name: str) -> bool:
        if name.partition("/")[0] in subfolders:
            return zlib.crc32(name.encode()) % size == rank
        return owners.get(name, 0) == rank

    with ExitStack() as exits:
        new_writer = partial(Writer, vault.store, upload, run=commit.run, compress=vault.compress)
        first_writer = cache(lambda: exits.enter_context(new_writer(part=0)))
        first_share = cache(
            lambda: (stamp_of(folder), read_folder(folder, first_writer(), is_mine))
        )
        invitations = on_first(lambda: first_writer().invite(size))

        def send() -> Json:
            if rank == 0:
                first_share()
                return None
            writer = exits.enter_context(new_writer(part=rank, invitation=invitations[rank]))
            contents = {
                name: store_torch(writer, read_torch(folder / name), folder / name)
                for name in filter(is_mine, owners)
            }
            for name in subfolders:
                only = partial(lambda inside, item: is_mine(f"{inside}/{item}"), name)
                contents[f"{name}/"] = read_dcp(folder / name, writer, only)
            writer.flush()
            return {name: encode_content(own) for name, own in contents.items()}, writer.findings()

        def commit_all() -> Checkpoint:
            stamp, imported = first_share()
            for contents, _ in reports:
                for name, encoded in contents.items():
                    imported.content = _with_share(imported.content, name, decode_content(encoded))
            first_writer().hear([findings for _, findings in reports])
            return commit_imported(
                first_writer(), folder, imported, commit, list_files(files), stamp
            )

        reports = on_each(send)[1:]
        return on_first(commit_all)


def _owners(folder: Path, args: TrainingArguments) -> dict[str, int]:
    """Say which process sends each file of a rank: that rank, unless its node lacks the file."""
    node = args.process_index - args.local_process_index  # The rank of the node's first process.

    def look() -> tuple[int, set[str]]:
        names = files_under(folder) if args.local_process_index == 0 and folder.is_dir() else ()
        return node, {name for name in names if _rank_in(name) is not None}

    nodes, seen = zip(*on_each(look), strict=True)
    owners: dict[str, int] = {}
    for first, names in enumerate(seen):
        for name in names:
            rank = _rank_in(name) or 0
            is_at_home = rank < len(nodes) and name in seen[nodes[rank]]
            owners.setdefault(name, rank if is_at_home else first)
    return owners


def _with_share(content: Content, name: str, share: Content) -> Content:
    items = saved_items(content.tree)
    items[name] = _filled(items.get(name), share.tree)
    names = sorted(items)
    tree = Node(DICT, [items[name] for name in names], names)
    return replace(content, tree=tree, types={**content.types, **share.types})


def _filled(tree: Tree, share: Tree) -> Tree:
    """Join two shares of one tree. Each has None in the places that the other has read."""
    if type(tree) is not Node or type(share) is not Node:
        return share if tree is None else tree
    return replace(tree, children=list(map(_filled, tree.children, share.children)))


def export_shares(
    vault: Vault,
    checkpoint: Checkpoint,
    folder: Path,
    keep: dict[str, bytes],
    args: TrainingArguments,
) -> None:
    """Replace the folder by the checkpoint's, plus the files `keep`. All processes call this."""
    rank, size = args.process_index, args.world_size
    with ExitStack() as exits:
        reader = cache(lambda: exits.enter_context(Reader(vault.store, as_ref(checkpoint))))
        plan = cache(lambda: folder_plan(reader(), optimizer=True))

        def write_common() -> None:
            with staged_folder(folder, plan(), True) as staged:
                for name, write in plan().items():
                    if _rank_in(name) not in range(size) and not name.endswith("/"):
                        write(staged / name)
                for name, data in (keep | {UNFINISHED_MARK: b""}).items():
                    (staged / name).write_bytes(data)

        def write_own() -> dict[str, Any]:
            for name, write in plan().items():
                if _rank_in(name) == rank:
                    write(folder / name)
            return {
                name: dcp_writer.write_items(reader(), tree, folder / name, rank, size)
                for name, tree in saved_items(reader().content.tree).items()
                if name in plan() and name.endswith("/")
            }

        def finish() -> None:
            for name in written[0] if rank == 0 else ():
                dcp_writer.write_metadata(folder / name, [share[name] for share in written])
            (folder / UNFINISHED_MARK).unlink(missing_ok=True)

        on_each_disk(args, write_common)
        written = on_each(write_own)
        on_each_disk(args, finish)
