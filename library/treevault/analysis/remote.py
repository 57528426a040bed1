"""The four analyses, asked of a server, so that only the answer travels."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from treevault.analysis.averaging import check_count
from treevault.analysis.results import (
    Diff,
    LeafStats,
    Nonfinite,
    decode_diff,
    decode_nonfinite,
    decode_stats,
)
from treevault.client import Client, wire
from treevault_schemas.json.dataclasses import decode
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.refs import Ref, check_run


@dataclass(frozen=True)
class RemoteAnalyses:
    """Each method has the server call the method of `LocalAnalyses` that has its name."""

    client: Client

    def diff(self, a: Ref, b: Ref, path: str = "", layers: bool = False) -> Diff:
        reply = self.client.ask("GET", "/v1/diff", a=a, b=b, path=path, layers=bool(layers))
        return decode_diff(reply)

    def stats(self, ref: Ref, path: str = "") -> list[LeafStats]:
        return decode_stats(self.client.ask("GET", wire.checkpoint_path(ref, "stats"), path=path))

    def first_nonfinite(self, run: str, strict: bool = False) -> Nonfinite | None:
        route = wire.run_path(check_run(run), "nonfinite")
        return decode_nonfinite(self.client.ask("GET", route, strict=bool(strict)))

    def average(self, refs: Sequence[Ref], commit: Commit, compress: bool = False) -> Checkpoint:
        check_count(len(refs))
        body = {"refs": list(map(str, refs)), "parents": commit.parents, "compress": compress}
        body |= wire.encode_labels(commit)
        route = wire.run_path(commit.run, "average")
        return decode(Checkpoint, self.client.ask("POST", route, body, key=uuid.uuid4().hex))
