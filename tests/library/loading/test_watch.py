import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import treevault
from tests.app.server.proxy import Proxy
from tests.servers import Server
from treevault_storage.runs import change


def steps(watcher):
    return [checkpoint.step for checkpoint in watcher]


def test_each_new_checkpoint_comes_once_in_commit_order(vault):
    vault.save("run", 0, step=1)
    vault.set_retention("run", keep_last=1)
    watcher = vault.watch("run", timeout=0)
    saved = [vault.save("run", step, step=step, metrics={"loss": 1.0}) for step in (5, 3, 9)]
    vault.save("other", 0)
    vault.save("run", 9, step=9, metrics={"more": 1.0})
    vault.tag("run", "prod")
    large = vault.save("run", 10, meta={"notes": "x" * 10_000})
    assert list(watcher) == [*saved, large]


def test_a_watcher_waits_for_a_run_that_is_yet_to_come(vault):
    watcher = vault.watch("run", timeout=60)
    threading.Timer(0.1, vault.save, ["run", 1]).start()
    assert next(watcher).ref == "run@0"
    assert steps(vault.watch("run", timeout=0.05)) == []


def test_a_consumer_goes_on_where_it_stopped(vault):
    first = vault.save("run", 1, step=10, tags=["seen"])
    for step in (30, 20):
        vault.save("run", step, step=step)
    for after in (first, 10, "run@10", "run@seen", 15):
        assert steps(vault.watch("run", after=after, timeout=0)) == [30, 20]
    vault.add_files("run@10", {"notes": b"x"})
    vault.save("run", 2, step=10, overwrite=True, force=True)
    vault.rename("run", "new")
    watcher = vault.watch("new", after=first, timeout=0)
    vault.save("new", 40, step=40)
    assert [checkpoint.ref for checkpoint in watcher] == ["new@30", "new@20", "new@10", "new@40"]


def test_a_tag_yields_whenever_it_names_another_checkpoint(vault):
    watcher = vault.watch("run@prod", timeout=0)
    vault.save("run", 0)
    promoted = vault.save("run", 1, tags=["prod", "other"])
    vault.tag("run@1", "prod")
    vault.tag("run@0", "prod")
    vault.save("run", "replaced", step=0, overwrite=True, force=True)
    vault.untag("run", "prod")
    vault.tag("run@0", "prod")
    assert steps(watcher) == [1, 0, 0, 0]
    assert steps(vault.watch("run@prod", after=promoted, timeout=0)) == [0, 0, 0]


def test_a_tag_is_told_when_it_comes_back_from_the_trash_or_with_many_others(vault):
    vault.save("run", 0), vault.save("run", 1)
    watcher = vault.watch("run@prod", timeout=0)
    vault.save("run", 0, step=0, tags=["first", "prod"])
    vault.delete_run("run", force=True), vault.undelete("run")
    assert steps(watcher) == [0, 0]


def test_going_on_reads_only_what_was_missed(local, monkeypatch):
    saved = [local.save("run", step) for step in range(40)]
    read, events = [], local.store.events

    def counted(*given, **options):
        read.extend((page := events(*given, **options)).items)
        return page

    monkeypatch.setattr(local.store, "events", counted)
    monkeypatch.setattr(local.store, "checkpoints", None)
    assert list(local.watch("run", after=saved[-3], timeout=0)) == saved[-2:] and len(read) < 20


def test_a_tag_that_moved_back_is_told_though_the_history_began_after_it_was_set(
    local, monkeypatch
):
    monkeypatch.setattr(change, "MAX_EVENTS", 2)
    local.save("run", 1, step=1)
    seen = local.save("run", 2, step=2, tags=["prod"])
    local.save("other", 0), local.tag("run@1", "prod")
    for after in (seen, 2):
        assert steps(local.watch("run@prod", after=after, timeout=0)) == [1]


def test_a_history_that_has_moved_on_is_never_skipped_in_silence(local, monkeypatch):
    monkeypatch.setattr(change, "MAX_EVENTS", 2)
    first = local.save("run", 0)
    lagging = local.watch("run", timeout=0)
    for step in range(1, 5):
        local.save("run", step)
    with pytest.raises(treevault.Conflict, match="would be missed"):
        next(lagging)
    assert steps(local.watch("run", after=first, timeout=0)) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("ref", "options"),
    [
        ("run@3", {}),
        ("run@best", {}),
        ("run@3@0123456789abcdef", {}),
        ("run", {"timeout": -1}),
        ("run", {"timeout": "1"}),
        ("run", {"timeout": float("nan")}),
        ("run", {"after": 1.5}),
        ("run", {"after": "other@1"}),
    ],
)
def test_what_cannot_be_watched_is_refused_at_the_call(local, ref, options):
    with pytest.raises(treevault.InvalidInput):
        local.watch(ref, **options)


def test_none_is_missed_or_repeated_across_cuts_restarts_and_replicas(tmp_path):
    with (
        Server(tmp_path / "data") as first,
        Server(tmp_path / "data") as second,
        Proxy(first.port, second.port) as balancer,
        treevault.open(balancer.url) as remote,
        treevault.open(tmp_path / "data") as local,
        ThreadPoolExecutor(1) as consumer,
    ):
        watcher = remote.watch("run", timeout=60)
        for number, trouble in enumerate([balancer.cut, first.restart, first.kill, balancer.cut]):
            waiting = consumer.submit(next, watcher)
            trouble()
            local.save("run", 0), local.save("run", 0)
            assert (waiting.result().step, next(watcher).step) == (2 * number, 2 * number + 1)
