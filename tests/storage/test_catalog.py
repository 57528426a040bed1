import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage.faults import operations
from tests.storage.places import delete, large, save, steps
from treevault_schemas.errors import Conflict, Unavailable
from treevault_schemas.runs.refs import Ref
from treevault_storage.log.records import Records


def insert(name, error=None):
    def write(tx):
        records = Records(tx, "")
        records.put(f"gc/test/{name}", 1)
        records.write()
        if error:
            raise error
        return name

    return write


def names(catalog):
    return catalog.read(lambda tx: Records(tx, "").keys("gc/test/"))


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
    catalog, run = repository._ledger.catalog, []
    with operations(lambda name, args, do: (run.append(name), do())[1]):
        a, b, c = all_at_once(catalog, [insert("a"), insert("b", Conflict("no")), insert("c")])
    assert (a.result(), type(b.exception()), c.result()) == ("a", Conflict, "c")
    assert run.count("COMMIT") == 2
    assert names(catalog) == ["a", "c"]


def test_ctrl_c_undoes_its_transaction_and_frees_the_catalog(place, repository):
    with pytest.raises(KeyboardInterrupt) as held:
        repository._ledger.catalog.write(insert("a", KeyboardInterrupt()))
    place.open()._ledger.catalog.write(insert("b"))
    assert held.traceback and names(repository._ledger.catalog) == ["b"]


def test_ctrl_c_in_one_thread_loses_no_other_threads_write(repository):
    errors = [KeyboardInterrupt()]

    def interrupted_once(name):
        return lambda tx: insert(name, errors and errors.pop())(tx)

    futures = all_at_once(repository._ledger.catalog, [interrupted_once(name) for name in "abc"])
    done = [future.result() for future in futures if not future.exception()]
    assert len(done) == 2 and names(repository._ledger.catalog) == done


def test_a_call_from_inside_another_is_refused_and_does_not_hang(repository):
    with pytest.raises(Unavailable, match="signal handler"):
        repository._ledger.catalog.write(lambda tx: repository.tag(Ref("r"), "x"))


def test_the_records_behave_like_a_dict(repository):
    dice, model = random.Random(0), {}

    def change(records):
        for _ in range(dice.randrange(12)):
            key = dice.choice(["a", "b", "é"]) * dice.randint(1, 3) + dice.choice("012")
            assert records.get(f"gc/test/{key}") == model.get(key)
            model[key] = dice.choice([None, dice.randint(1, 9)])
            records.put(f"gc/test/{key}", model[key])
            if dice.random() < 0.2:
                after, limit = dice.choice(["", *model]), dice.choice([None, 1, 3])
                wanted = sorted(item for item in model.items() if item[1] and item[0] > after)
                assert list(records.scan("gc/test/", after, limit)) == wanted[:limit]

    for _ in range(60):
        repository._ledger.change(change)
        repository._ledger.read(Records.audit)


def test_the_work_of_a_save_a_list_and_a_sweep_does_not_grow_with_the_repository(directory):
    """Counted in steps of SQLite's virtual machine."""
    repository = directory.open()
    repository.set_retention("r", {"keep_last": 2, "keep_every": 2, "keep_best": 2, "metric": "m"})

    def grow_to(count):
        for step in range(2 * len(steps(repository, "r")), 2 * count, 2):
            save(repository, "r", {"w": b"%d" % step}, step, metrics={"m": 1.0}, inline=True)
        repository.gc()

    def work(seed, step):
        counted = []
        catalog = repository._ledger.catalog
        sqlite = catalog.read(lambda tx: tx.connection.connection.driver_connection)
        sqlite.set_progress_handler(lambda: counted.append(1), 1)
        save(repository, "r", {"w": large(seed)}, step, metrics={"m": 2.0})
        save(repository, "other", {"w": large(-seed)}), delete(repository, "other", trash=False)
        repository._housekeeping.sweep()
        repository.runs(), repository.checkpoints("r", limit=3)
        repository.checkpoint(Ref("r", "best"))
        sqlite.set_progress_handler(None, 1)
        return len(counted)

    grow_to(10), work(10, 20), grow_to(12)
    few = work(11, 24)
    grow_to(100)
    assert work(12, 200) < few * 1.1
