"""The four analyses, asked of a server, so that only the answer travels."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from treevault.analysis.averaging.mean import check_weights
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

    def diff(
        self, a: Ref, b: Ref, path: str = "", layers: bool = False, path_b: str | None = None
    ) -> Diff:
        return decode_diff(
            self.client.ask(
                "GET", "/v1/diff", a=a, b=b, path=path, path_b=path_b, layers=bool(layers)
            )
        )

    def stats(self, ref: Ref, path: str = "") -> list[LeafStats]:
        return decode_stats(self.client.ask("GET", wire.checkpoint_path(ref, "stats"), path=path))

    def first_nonfinite(
        self, run: str, strict: bool = False, after: int | None = None, path: str = ""
    ) -> Nonfinite | None:
        route = wire.run_path(check_run(run), "nonfinite")
        reply = self.client.ask("GET", route, strict=bool(strict), after=after, path=path)
        return decode_nonfinite(reply)

    def average(
        self,
        refs: Sequence[Ref],
        commit: Commit,
        compress: bool = False,
        path: str = "",
        weights: Sequence[float] | None = None,
        exclude_files: Sequence[str] = (),
    ) -> Checkpoint:
        body = {"refs": list(map(str, refs)), "parents": commit.parents, "compress": compress}
        body |= {"path": path, "weights": check_weights(len(refs), weights)}
        body |= {"exclude_files": list(exclude_files)}
        body |= wire.encode_labels(commit)
        route = wire.run_path(commit.run, "average")
        return decode(Checkpoint, self.client.ask("POST", route, body, key=uuid.uuid4().hex))
