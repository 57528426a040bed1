"""Saves and loads over loopback HTTP, with the client and the server on the same cores."""

from contextlib import closing
from functools import partial
from pathlib import Path

import httpx

import treevault
from benchmarks import idle, workloads
from benchmarks.clients import small_saves
from benchmarks.contenders import Orbax
from benchmarks.disk import save_trial
from benchmarks.measure import Figure, Report, fresh, interleaved, ratio, seconds
from tests.servers import Server

OURS, ORBAX, IDLE = "treevault over HTTP", "Orbax on the disk", "idle uvicorn"
LOCAL = "treevault on the disk"


def http(report: Report, folder: Path, rounds: int) -> None:
    with (
        Server(fresh(folder / "served"), fresh=True) as server,
        treevault.open(server.url) as vault,
        treevault.open(fresh(folder / "local")) as local,
        idle.serving() as port,
    ):
        for size, state in (
            ("149 MB", workloads.tenth(workloads.gpt2())),
            ("1.49 GB", workloads.gpt2()),
        ):
            saves, loads = _transfers({OURS: vault, LOCAL: local}, port, folder, state, rounds)
            report.add("Loopback HTTP", f"save, {size}", saves)
            report.add("Loopback HTTP", f"load, {size}", loads)
        for label, figures in (("save", saves), ("load", loads)):
            report.at_most(
                f"HTTP {label}: time over the directory's", ratio(figures, OURS, LOCAL), 2
            )
            report.at_most(
                f"HTTP {label}: time over Orbax's on the disk", ratio(figures, OURS, ORBAX), 1
            )
            report.at_least(
                f"HTTP {label}: speed over an idle uvicorn's",
                100 * ratio(figures, IDLE, OURS),
                70,
                "%",
            )
        _slice(report, server.url, rounds)

        base = workloads.weights()
        before = _received(server.url)
        vault.save("run", workloads.with_adapters(base))
        report.at_most(
            "1% changed: bytes sent",
            100 * (_received(server.url) - before) / workloads.nbytes(base),
            2,
            "%",
        )


def _transfers(
    vaults: dict[str, treevault.Vault], port: int, folder: Path, state: workloads.State, rounds: int
) -> list[dict[str, Figure]]:
    def save(vault: treevault.Vault) -> float:
        for checkpoint in vault.checkpoints("run"):
            vault.delete(checkpoint.ref)
        vault.gc()
        fresh(folder / "settled")
        return seconds(lambda: vault.save("run", state))

    size = workloads.nbytes(state)
    saves = {
        **{name: partial(save, vault) for name, vault in vaults.items()},
        ORBAX: partial(save_trial, "Orbax", folder, state),
        IDLE: lambda: seconds(lambda: idle.upload(port, size)),
    }
    figures = [interleaved(saves, rounds)]
    with closing(Orbax(folder / "Orbax", state)) as orbax:
        loads = {
            **{name: partial(vault.load, "run") for name, vault in vaults.items()},
            ORBAX: orbax.load,
            IDLE: lambda: idle.download(port, size),
        }
        return [
            *figures,
            interleaved({name: partial(seconds, load) for name, load in loads.items()}, rounds),
        ]


def _slice(report: Report, url: str, rounds: int) -> None:
    rows = {"format": "msgpack", "path": "['model.transformer.wte.weight']", "slice": "10000:30000"}
    with httpx.Client(base_url=url, timeout=120) as client:

        def get(query: dict[str, str]) -> int:
            with client.stream("GET", "/v1/runs/run/checkpoints/latest", params=query) as reply:
                return sum(map(len, reply.raise_for_status().iter_raw()))

        queries = {"all": {"format": "msgpack"}, "a slice, 61 MB": rows}
        figures = interleaved(
            {name: partial(seconds, partial(get, query)) for name, query in queries.items()}, rounds
        )
        share = get(rows) / get(queries["all"])
    report.add("Part of 1.49 GB", "GET as msgpack", figures)
    report.at_most(
        "a slice: time over its share", ratio(figures, "a slice, 61 MB", "all") / share, 2
    )


def _received(url: str) -> float:
    lines = httpx.get(f"{url}/metrics").text.splitlines()
    return sum(
        float(line.split()[-1])
        for line in lines
        if line.startswith("treevault_received_bytes_total")
    )


def rate(report: Report, folder: Path, rounds: int) -> None:
    """Measure small saves to a new repository and to a full one, which takes minutes to fill."""
    small_saves(str(fresh(folder / "full")), 2, 50_000)
    with (
        Server(fresh(folder / "empty"), fresh=True) as empty,
        Server(folder / "full", fresh=True) as full,
    ):
        servers = {"a new repository": empty, "100,000 checkpoints stored": full}
        samples = [
            {name: small_saves(server.url, 8, 150) for name, server in servers.items()}
            for _ in range(min(rounds, 3))
        ]
    rates = {name: Figure.of([sample[name][0] for sample in samples]) for name in servers}
    latencies = {name: Figure.of([sample[name][1] for sample in samples]) for name in servers}
    table = "10 KB saves over HTTP from 8 processes"
    report.add(
        table,
        "saves a second",
        {name: f"{r.median:.0f} ({r.low:.0f}-{r.high:.0f})" for name, r in rates.items()},
    )
    report.add(table, "median latency", latencies)
    report.at_least("10 KB saves a second", rates["a new repository"].median, 200, "")
    report.at_most(
        "10 KB latency: with 100,000 stored over with none",
        ratio(latencies, *reversed(servers)),
        1.1,
    )
