"""Whatever state the catalog is in, it gives the right answer or says to run `recover`."""

import random
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.storage.places import LONG, Place, contents, delete, large, load, save
from tests.storage.services import MEMORY
from treevault_schemas.errors import Forbidden, RepositoryError
from treevault_schemas.runs.listing import Search
from treevault_schemas.runs.refs import Ref
from treevault_storage.upkeep.recover import recover

FROZEN = large(0)
NEW = {"frozen": FROZEN, "own": b"new"}
QUESTIONS = [
    lambda r: r.runs(),
    lambda r: r.checkpoints("r"),
    lambda r: [r.checkpoint(Ref("r", at)) for at in ("latest", "best", "prod", 1)],
    lambda r: r.find(Search(metric="loss")),
    lambda r: r.events(),
    lambda r: r.trash(),
    lambda r: r.retention("r"),
    contents,
]


@pytest.fixture
def original(tmp_path):
    """A repository, the right answers, and its catalog's bytes from two changes ago."""
    with tempfile.TemporaryDirectory(dir=MEMORY or tmp_path) as top:
        place = Place(Path(top, "original"))
        repository = place.open()
        repository.set_retention("r", {"keep_last": 5, "metric": "loss"})
        for step in range(4):
            if step == 3:
                older = Path(place.location, "catalog.sqlite").read_bytes()
            tree = {"frozen": FROZEN, "own": b"%d" % step}
            save(repository, "r", tree, metrics={"loss": 2.5 + step}, inline=True)
        repository.tag(Ref("r", 2), "prod"), repository.fork(Ref("r", 1), "s")
        delete(repository, "r@3")
        answers = [ask(repository) for ask in QUESTIONS]
        place.close()
        yield place, answers, older


def does_no_harm(original, catalog):
    """Returns whether the damage was noticed."""
    source, answers, _ = original
    expected, noticed = dict(answers[-1]), []

    def attempt(call):
        try:
            return call()
        except Forbidden:  # A flipped bit in its header can make SQLite take it for read-only.
            noticed.append(True)
        except RepositoryError as error:
            assert "treevault recover" in str(error)
            noticed.append(True)

    copy = Path(source.location).with_name("copy")
    with closing(source.copy_to(copy)) as place:
        (copy / "catalog.sqlite").write_bytes(catalog)
        if repository := attempt(place.open):
            for ask, answer in zip(QUESTIONS, answers, strict=True):
                assert attempt(lambda: ask(repository)) in (answer, None)  # noqa: B023
            if attempt(lambda: save(repository, "r", NEW, 9, inline=True)):
                expected["r@9"] = NEW, ()
            if attempt(lambda: delete(repository, "r@0")):
                del expected["r@0"]
            attempt(repository.gc)
        place.close()
        assert recover(copy).damaged == 0
        repository = place.open()
        assert contents(repository) == expected and repository.verify().ok
        save(repository, "r", NEW)
        assert load(repository, "r") == NEW
    shutil.rmtree(copy)
    return bool(noticed)


@pytest.mark.parametrize("count", [25, pytest.param(3000 if LONG else 300, marks=pytest.mark.slow)])
def test_any_bit_may_flip(original, count):
    data = Path(original[0].location, "catalog.sqlite").read_bytes()
    used = [at for at, byte in enumerate(data) if byte]
    # The headers of the file and of its pages, and the schema, are small and matter most.
    structure = [at for at in used if at < 4096 or at % 4096 < 40]
    dice, noticed = random.Random(count), 0
    for number in range(count):
        damaged = bytearray(data)
        at, bit = dice.choice(structure if number % 2 else used), 1 << dice.randrange(8)
        damaged[at] ^= bit
        print(f"byte {at}, bit {bit}")
        noticed += does_no_harm(original, damaged)
    assert noticed > count // 4


@pytest.mark.slow
def test_any_page_may_be_an_old_one_or_zeros(original):
    place, _, older = original
    data, noticed = Path(place.location, "catalog.sqlite").read_bytes(), 0
    for at in range(0, len(data), 4096):
        for page in (older[at : at + 4096].ljust(4096, b"\0"), bytes(4096)):
            noticed += does_no_harm(original, data[:at] + page + data[at + 4096 :])
    assert noticed > len(data) // 4096


@pytest.mark.parametrize("prefix", ["run/r", "step/", "manifest/", "pack/", "trash/", "event/"])
def test_any_row_may_be_missing(original, tmp_path, prefix):
    file = shutil.copy(Path(original[0].location, "catalog.sqlite"), tmp_path / "edited")
    with closing(sqlite3.connect(file)) as database, database:
        (key,) = database.execute(
            "SELECT min(key) FROM treevault_records WHERE key >= ?", [prefix.encode()]
        ).fetchone()
        database.execute("DELETE FROM treevault_records WHERE key = ?", [key])
    assert does_no_harm(original, Path(file).read_bytes())


def test_a_row_that_goes_missing_after_opening_is_never_a_run_that_does_not_exist(place):
    save(repository := place.open(), "r", NEW)
    literal = "'run/r'" if place.catalog else "CAST('run/r' AS BLOB)"
    sql = f"DELETE FROM treevault_records WHERE key = {literal}"
    repository._ledger.catalog.write(lambda tx: tx.command(sql))
    for call in (lambda: load(repository, "r"), repository.runs, repository.gc):
        with pytest.raises(RepositoryError, match="treevault recover"):
            call()
    recover(place.location, place.catalog)
    assert load(repository, "r") == NEW
