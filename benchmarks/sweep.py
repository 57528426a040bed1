"""The calls, commands and routes, each timed once on four inputs, to find those that stand out.

Each list runs in its order on one vault, so an item may use what an earlier item has made.
Commands run in this process; `ls` in interfaces.py times the start of one.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np

import treevault
from benchmarks.measure import Figure, Report, fresh, seconds
from tests.servers import Server
from treevault_app.cli import main

Items = dict[str, Callable[[], object]]


class Input(NamedTuple):
    layers: int
    width: int
    steps: int = 3
    runs: int = 0


INPUTS = {
    "small": Input(layers=3, width=7),
    "9,000 leaves": Input(layers=1500, width=13),
    "100 MB": Input(layers=4, width=1450),
    "400 steps, 100 runs": Input(layers=1, width=5, steps=400, runs=100),
}
COMMANDS = """
    ls; ls run; show run; show run --json; find --metric loss; history; diff run@0 run@1;
    diff run@0 run@1 --layers; stats run; nonfinite run; average run@0 run@1 --to c1 --path model;
    export run c.safetensors; import c.safetensors c2; copy vault c-copy; tag run@0 c; untag run c;
    label run@0 --metric c=1; add-files c2 notes.txt; fork run c3; rename c3 c4; rm run@1; trash;
    undelete run@1; rollback run@1; undelete run; retention run --keep-last 1 --dry-run;
    delete-run c4; verify; gc
"""
_RUN = "/v1/runs/run"
_ONE = f"{_RUN}/checkpoints/1"
ROUTES = {
    **dict.fromkeys(
        f"""
        /v1/runs {_RUN} {_RUN}/checkpoints {_RUN}/retention {_RUN}/nonfinite {_ONE}/info
        {_ONE}/treespec {_ONE}/manifest {_ONE}/files {_ONE}/stats {_ONE}?format=msgpack
        {_ONE}?format=safetensors {_ONE}?format=npz {_ONE}?format=safetensors&dtype=bfloat16
        {_ONE}?format=json&path=model.layer0.bias {_ONE}/folder?path=model /v1/find?metric=loss
        /v1/diff?a=run@0&b=run@1 /v1/history /v1/events/next?after=0 /v1/trash /v1/summary /v1/types
        /v1/project /v1/projects /healthz /metrics /runs /runs/run /runs/run/1
        /compare?a=run@0&b=run@2 /history /trash /nonfinite?run=run
        """.split(),
        ("GET", None),
    ),
    f"{_RUN}/tags/h": ("PUT", {"at": 1}),
    f"{_ONE}/label": ("POST", {"metrics": {"h": 1}}),
    f"{_ONE}/fork": ("POST", {"run": "h1"}),
    "/v1/runs/h1/rename": ("POST", {"run": "h2"}),
    "/v1/runs/h2": ("DELETE", None),
    f"{_ONE}/rollback": ("POST", None),
    "/v1/undelete": ("POST", {"ref": "run"}),
    "/v1/delete": ("POST", {"refs": ["run@0"]}),
    "/v1/verify": ("POST", None),
    "/v1/gc": ("POST", None),
}


def sweep(report: Report, folder: Path, rounds: int) -> None:
    for column, given in INPUTS.items():
        with chdir(fresh(folder / "sweep")):
            for name, work in items(given):
                figure = Figure.of([seconds(work, collect=False)])
                report.add("Each call, command and route, once", column, {f"`{name}`": figure})


def items(given: Input) -> Iterator[tuple[str, Callable[[], object]]]:
    """Fill a vault in the current folder, and yield what is to be timed on it."""
    Path("notes.txt").write_text("notes")
    with treevault.open("vault") as vault, treevault.open("copy") as other:
        for step in range(given.steps):
            vault.save("run", tree := _tree(given, step), metrics={"loss": 1 / (step + 1)})
        for number in range(given.runs):
            vault.fork(f"run@{number}", f"fork-{number}")
        yield from _calls(vault, other, tree).items()
    for command in map(str.strip, COMMANDS.split(";")):
        yield f"treevault {command}", partial(_command, command.split())
    with (
        Server(Path("vault").resolve()) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http,
    ):

        def request(method: str, address: str, **body: object) -> bytes:
            return http.request(method, address, **body).raise_for_status().content

        for format in ("msgpack", "safetensors", "npz"):
            body = request("GET", f"{_RUN}/checkpoints/0?format={format}")
            address = f"/v1/runs/posted/checkpoints?format={format}"
            # As a file, since httpx takes quadratic time to send one long `bytes`.
            yield f"POST {address}", partial(request, "POST", address, content=io.BytesIO(body))
        for address, (method, json) in ROUTES.items():
            yield f"{method} {address}", partial(request, method, address, json=json)


def _tree(given: Input, seed: int) -> dict:
    normal = partial(np.random.default_rng(seed).standard_normal, dtype=np.float32)

    def layers() -> dict:
        shapes = {"weight": (given.width, given.width), "bias": given.width}
        return {
            f"layer{number}": {name: normal(shape) for name, shape in shapes.items()}
            for number in range(given.layers)
        }

    return {"model": layers(), "opt": [layers(), layers()], "step": seed}


def _calls(vault: treevault.Vault, other: treevault.Vault, tree: dict) -> Items:
    calls: Items = {
        "save": partial(vault.save, "own", tree),
        "save, unchanged": partial(vault.save, "own", tree),
        "save(dtype=)": partial(vault.save, "own", tree, dtype="bfloat16"),
        "save_async": lambda: vault.save_async("own", tree).result(),
        "load": partial(vault.load, "run"),
        "load(like=)": partial(vault.load, "run", like=tree),
        "load(into=)": partial(vault.load, "run", into=tree),
        "load(path=)": partial(vault.load, "run", path="model.layer0"),
        "load(lazy=True)": partial(vault.load, "run", lazy=True),
        "save of a lazy tree": lambda: vault.save("lazy", vault.load("run", lazy=True)),
        "follow": lambda: next(iter(vault.follow("run", into=tree))),
        "inspect": lambda: str(vault.inspect("run")),
        "diff": lambda: str(vault.diff("run@0", "run@1")),
        "diff with a live tree": partial(vault.diff, "run", tree),
        "stats": lambda: str(vault.stats("run")),
        "first_nonfinite": partial(vault.first_nonfinite, "run", strict=True),
        "average": partial(vault.average, ["run@0", "run@1"], "mean", path="model"),
    }
    for name in ("file.safetensors", "file.npz", "file.msgpack"):
        calls[f"export to {name}"] = partial(vault.export, "run", name)
        calls[f"import_file of {name}"] = partial(vault.import_file, name, "imported")
    return calls | {
        "copy": partial(vault.copy, other, ["run"]),
        "copy, again": partial(vault.copy, other, ["run"]),
        "runs": vault.runs,
        "checkpoints": partial(vault.checkpoints, "run"),
        "find": partial(vault.find, metric="loss"),
        "history": vault.history,
        "add_files": partial(vault.add_files, "own", {"notes": b"notes"}),
        "files": partial(vault.files, "own"),
        "tag": partial(vault.tag, "run@0", "first"),
        "untag": partial(vault.untag, "run", "first"),
        "label": partial(vault.label, "run@0", meta={"note": "first"}),
        "fork": partial(vault.fork, "run", "forked"),
        "fork(path=)": partial(vault.fork, "run", "part", path="model"),
        "rename": partial(vault.rename, "forked", "renamed"),
        "rollback": partial(vault.rollback, "run@0"),
        "trash": vault.trash,
        "undelete": partial(vault.undelete, "run"),
        "set_retention(thin=)": partial(vault.set_retention, "own", thin={"['opt']": 1}),
        "delete": partial(vault.delete, "own@0"),
        "delete_run": partial(vault.delete_run, "imported"),
        "verify": vault.verify,
        "gc": vault.gc,
    }


def _command(words: list[str]) -> None:
    with redirect_stdout(io.StringIO()):
        if main(["--vault", "vault", *words]):
            raise RuntimeError(f"treevault {' '.join(words)} failed")
