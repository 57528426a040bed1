import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage.faults import operations
from tests.storage.places import large, save, steps
from treevault_schemas.checkpoints import Retention
from treevault_schemas.errors import Conflict, Unavailable
from treevault_schemas.refs import Ref


def insert(name, error=None):
    def write(tx):
        tx.run("INSERT INTO types (name, description) VALUES (:name, '')", name=name)
        if error:
            raise error
        return name

    return write


def names(catalog):
    return catalog.read(lambda tx: tx.column("SELECT name FROM types ORDER BY name"))


def all_at_once(catalog, functions):
    """Their futures, after all have had to wait for one transaction."""
    busy = threading.Event()

    def block(tx):
        busy.set()
        while len(catalog._waiting) < len(functions):
            time.sleep(0.001)

    with ThreadPoolExecutor(len(functions) + 1) as pool:
        pool.submit(catalog.write, block)
        busy.wait()
        return [pool.submit(catalog.write, function) for function in functions]


def test_waiting_writers_share_a_transaction_and_fail_alone(repository):
    catalog, run = repository._catalog, []
    with operations(lambda name, args, do: (run.append(name), do())[1]):
        a, b, c = all_at_once(catalog, [insert("a"), insert("b", Conflict("no")), insert("c")])
    assert (a.result(), type(b.exception()), c.result()) == ("a", Conflict, "c")
    assert run.count("COMMIT") == 2
    assert names(catalog) == ["a", "c"]


def test_ctrl_c_undoes_its_transaction_and_frees_the_catalog(place, repository):
    with pytest.raises(KeyboardInterrupt) as held:
        repository._catalog.write(insert("a", KeyboardInterrupt()))
    place.open()._catalog.write(insert("b"))
    assert held.traceback and names(repository._catalog) == ["b"]


def test_ctrl_c_in_one_thread_loses_no_other_threads_write(repository):
    errors = [KeyboardInterrupt()]

    def interrupted_once(name):
        return lambda tx: insert(name, errors and errors.pop())(tx)

    futures = all_at_once(repository._catalog, [interrupted_once(name) for name in "abc"])
    done = [future.result() for future in futures if not future.exception()]
    assert len(done) == 2 and names(repository._catalog) == done


def test_a_call_from_inside_another_is_refused_and_does_not_hang(repository):
    with pytest.raises(Unavailable, match="signal handler"):
        repository._catalog.write(lambda tx: repository.tag(Ref("r"), "x"))


def test_the_work_of_a_save_a_list_and_a_sweep_does_not_grow_with_the_repository(directory):
    """Counted in steps of SQLite's virtual machine."""
    repository = directory.open()
    repository.set_retention("r", Retention(keep_last=2, keep_every=2, keep_best=2, metric="m"))

    def grow_to(count):
        for step in range(2 * len(steps(repository, "r")) + 100, 2 * count + 100, 2):
            save(repository, "r", {"w": b"%d" % step}, step, metrics={"m": 1.0}, inline=True)

    def work(seed):
        counted = []
        sqlite = repository._catalog.read(lambda tx: tx.connection.connection.driver_connection)
        sqlite.set_progress_handler(lambda: counted.append(1), 1)
        repository._housekeeping.sweep()
        save(repository, "r", {"w": large(seed)}, 2 * seed, metrics={"m": 2.0})
        repository.runs(), repository.checkpoints("r", limit=3)
        repository.checkpoint(Ref("r", "best"))
        repository.delete(Ref("r"))
        sqlite.set_progress_handler(None, 1)
        repository.gc()
        return len(counted)

    grow_to(10)
    few = work(1)
    grow_to(100)
    assert work(2) < few + 45
