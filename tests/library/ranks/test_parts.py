"""A manifest in parts: what ranks store, what they read, and all that has to work on one."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treevault
from tests.damage import flip_a_bit, pack_file
from tests.library.ranks.threads import Threads
from tests.servers import Server
from treevault.loading.agreement import chosen
from treevault.transfer.reader import Reader
from treevault.transfer.write_parts import attach_parts
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import encode_sized
from treevault_schemas.errors import MissingChunks
from treevault_schemas.manifest.content import Content, decode_content, dumps, encode_content
from treevault_schemas.manifest.parts import encode_part
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.arrays import Array
from treevault_storage.packs.reader import Packs


def noise(seed, rows=96):
    return np.random.default_rng(seed).random((rows, 1024), np.float32)


TREE = {"b": noise(0), "a": noise(1), "tiny": np.arange(2), "none": np.ones((0, 3)), "step": 5}


def same(tree, wanted):
    return tree.keys() == wanted.keys() and all(np.array_equal(tree[k], wanted[k]) for k in tree)


@pytest.fixture
def job(tmp_path):
    with Threads(tmp_path / "local", 3) as threads:
        yield threads


@pytest.fixture(params=["directory", "url"])
def any_job(request, tmp_path):
    if request.param == "directory":
        yield request.getfixturevalue("job")
    else:
        with Server(tmp_path / "served") as server, Threads(server.url, 3) as threads:
            yield threads


def test_equal_data_is_stored_once_and_small_changes_as_patches(any_job):
    job, changed = any_job, TREE | {"a": TREE["a"].copy()}
    changed["a"][::8, 0] += 1
    assert job.save("run", TREE).new_bytes == 2 * noise(0).nbytes + 16
    assert job.save("run", TREE).new_bytes == 0
    assert job.save("run", changed).new_bytes < 2000
    job.vault.delete("run@0"), job.vault.delete("run@1"), job.vault.gc()
    assert same(job.vault.load("run"), changed) and not job.vault.verify().damage


def test_whatever_reads_or_extends_a_checkpoint_works_on_one_in_parts(any_job, tmp_path):
    vault = any_job.vault
    first = any_job.save("run", TREE, step=0)
    assert any_job.save("run", TREE, step=0).id == first.id
    any_job.save("run", TREE | {"a": 3 * TREE["a"]})
    vault.add_files("run@0", {"config.json": b"{}"})
    assert vault.inspect("run@0").content.parts and dict(vault.files("run@0"))
    vault.average(["run@0", "run@1"], "mean", exclude_files="*")
    assert np.allclose(vault.load("mean")["a"], 2 * TREE["a"])
    assert np.array_equal(vault.load("mean")["b"], TREE["b"])
    vault.export("run@0", tmp_path / "out.npz")
    with treevault.open(tmp_path / "copy") as copy:
        vault.copy(copy)
        assert same(copy.load("run@0"), TREE)
        assert copy.inspect("run@0").content.digest == vault.inspect("run@0").content.digest


def test_a_rank_reads_only_its_own_part_and_makes_one_file(job, tmp_path):
    job.save("run", TREE)
    assert len(list((tmp_path / "local/packs").iterdir())) <= 3 + 3

    def program(store, group):
        with chosen(store, Ref("run"), "", group.job, 30) as reader:
            rows = range(32 * group.rank, 32 * group.rank + 32)
            found = reader.array(reader.content.tree.children[0], (rows, range(1024)))
            assert np.array_equal(found, TREE["b"][rows])
            return list(reader.content.parts._lines)

    assert job.each(program) == [[0], [1], [2]]


def test_a_checkpoint_that_is_deleted_stays_for_the_ranks_that_still_load_it(job):
    job.save("run", TREE)
    readers = job.each(lambda store, group: chosen(store, Ref("run"), "", group.job, 30))
    readers[0].close()
    job.vault.delete("run@0"), job.vault.gc()
    for reader in readers[1:]:
        with reader:
            assert np.array_equal(reader.array(reader.content.tree.children[0]), TREE["b"])


def test_replicas_are_stored_once_and_have_to_be_equal(job):
    def halves(rank, array):
        return [(slice(48 * (rank % 2), 48 * (rank % 2) + 48), slice(0, 1024))]

    assert job.save("run", {"w": noise(0)}, halves).new_bytes == noise(0).nbytes
    assert np.array_equal(job.vault.load("run")["w"], noise(0))
    with pytest.raises(
        treevault.TreeMismatch, match=r"\['w'\]  rank 2's replica .* has other values"
    ):
        job.save("run", lambda rank: {"w": noise(rank // 2)}, halves)


def test_ranks_may_order_their_keys_differently_but_not_differ_in_shards(job):
    job.save(
        "run", lambda rank: dict(sorted(TREE.items(), key=lambda kv: kv[0], reverse=rank == 1))
    )
    assert same(job.vault.load("run"), TREE)
    with pytest.raises(treevault.TreeMismatch, match=r"\['b'\].*rank 1 has a sharded float32\[9"):
        job.save("run", lambda rank: TREE | {"b": noise(0, 9 if rank else 96)})
    with pytest.raises(treevault.TreeMismatch, match="do not add up"):
        job.save("run", {"w": noise(0)}, lambda rank, array: job.rows(rank, array)[: rank % 2])


def test_any_boxes_on_any_ranks_come_back(job):
    @settings(max_examples=5)
    @given(st.sets(st.integers(1, 6)), st.sets(st.integers(1, 4)), st.randoms())
    def check(rows, columns, random):
        tree = {"x": np.arange(35).reshape(7, 5), "y": np.arange(35, dtype="u1").reshape(7, 5)}
        cuts = [[0, *sorted(at), end] for at, end in ((rows, 7), (columns, 5))]
        down, across = (list(map(slice, at, at[1:])) for at in cuts)
        boxes = [
            ((a, b), random.sample(range(3), random.randint(1, 2))) for a in down for b in across
        ]
        job.save("run", tree, lambda rank, _: [box for box, ranks in boxes if rank in ranks])
        assert same(job.vault.load("run"), tree)
        with Reader(job.stores[0], Ref("run")) as reader:
            found = reader.array(reader.content.tree.children[0], (range(5, 0, -2), range(1, 3)))
        assert np.array_equal(found, tree["x"][5:0:-2, 1:3])

    check()


def test_a_rank_mends_a_shard_that_has_rotted(job, tmp_path):
    job.save("run", TREE)
    flip_a_bit(job.vault, tmp_path / "local", "run", "['b']", chunk=2)
    assert job.vault.verify(full=False).damage[0].paths == ("['b']",)
    assert job.save("run", TREE).new_bytes == 0
    assert same(job.vault.load("run"), TREE) and job.vault.verify().ok


def test_each_rank_hashes_its_own_packs_when_they_are_due(job, monkeypatch):
    job.save("run", TREE)
    job.stores[0].suspect([c.pack for c in job.vault.inspect("run").content.chunks()])
    hashed, damaged = [], Packs.damaged
    monkeypatch.setattr(
        Packs,
        "damaged",
        lambda p, chunks: hashed.extend((p, c) for c in chunks) or damaged(p, chunks),
    )
    assert job.save("run", TREE).new_bytes == 0
    assert len({chunk for _, chunk in hashed}) == len(hashed)
    assert {packs for packs, _ in hashed} == {store._opened.packs for store in job.stores}


def test_ranks_reuse_the_equal_shards_of_another_run(job):
    job.save("run", TREE)
    assert job.save("sweep", {"head": noise(2), "frozen": TREE["b"]}).new_bytes == noise(0).nbytes


def test_a_damaged_part_is_reported_and_the_next_save_is_sound(job, tmp_path):
    job.save("run", TREE)
    (text,) = job.vault.inspect("run").content.parts.parts[1].text
    with pack_file(tmp_path / "local", text).open("r+b") as file:
        file.seek(text.offset + 20), file.write(b"!")
    with pytest.raises(treevault.Damaged, match="manifest of run@0 is damaged"):
        job.vault.load("run")
    assert job.vault.verify().damage[0].ref == "run@0"
    job.save("run", TREE)
    assert same(job.vault.load("run"), TREE)


def test_parts_outlast_gc_and_a_recovery(job, tmp_path):
    job.save("run", TREE)
    job.vault.gc()
    shutil.copytree(tmp_path / "local", tmp_path / "copy")
    treevault.recover(tmp_path / "copy")
    with treevault.open(tmp_path / "copy") as vault:
        vault.gc()
        assert same(vault.load("run"), TREE)
        vault.delete("run@0"), vault.gc()
    assert not list((tmp_path / "copy/packs").iterdir())


@pytest.mark.parametrize(
    ("forge", "error"),
    [
        (lambda cs: encode_part(cs[:-1]), "needs 1 lines"),
        (lambda cs: (encode_part(cs)[0], "0" * 32), "does not have its digest"),
        (lambda cs: ("\xff x\n", encode_part(cs)[1]), "a chunk is"),
        (lambda cs: encode_part([cs[0]._replace(hash="0" * 64)]), "has no chunk"),
        (lambda cs: encode_part([cs[0]._replace(pack="0" * 48)]), "lacks chunks"),
    ],
)
def test_a_commit_checks_what_the_parts_say(job, forge, error):
    job.save("run", {"w": noise(0)})
    old = job.vault.inspect("run").content.arrays[0]
    parts = [encode_part(shard.data) for shard in old.shards]
    array = Array(old.form, replace(old.data, shards=()))
    with Writer(job.stores[0]) as writer:
        parts[2] = forge(old.shards[2].data)
        texts = [writer.text(text.encode()) for text, _ in parts]
        writer.flush()
        records = [
            [list(map(encode_sized, t.chunks())), p[1]] for t, p in zip(texts, parts, strict=True)
        ]
        attach_parts(records, writer.store.fetch, [array], [old.shards.layout])
        with pytest.raises((treevault.InvalidInput, MissingChunks), match=error):
            writer.commit(Commit("forged"), Content(array))
    assert job.vault.checkpoints("forged") == []


@pytest.mark.parametrize(
    "spoil",
    [
        lambda m: m["layouts"][0].pop(),
        lambda m: m["layouts"][0][0].__setitem__(2, 3),
        lambda m: m["layouts"].__setitem__(0, 1),
        lambda m: m["digests"].pop(),
        lambda m: m["parts"][0].append([]),
        lambda m: m["leaves"][0][1].update(number=0),
        lambda m: m["leaves"][0][1].update(number=9),
        lambda m: m["leaves"][0][1].update(layout=2),
        lambda m: m["leaves"][0][1].update(layout=-1),
    ],
)
def test_a_malformed_manifest_is_refused(manifest, spoil):
    data = json.loads(manifest)
    assert dumps(encode_content(decode_content(data))) == manifest
    spoil(data)
    with pytest.raises(treevault.InvalidInput):
        decode_content(data)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    with Threads(tmp_path_factory.mktemp("parts"), 3) as job:
        job.save("run", TREE)
        return dumps(encode_content(job.vault.inspect("run").content))


def test_a_copy_that_a_rank_stored_in_vain_is_no_damage_and_goes_with_its_checkpoint(job, tmp_path):
    job.save("run", TREE | {"stored_by_all": np.float32(0.5)})
    job.vault.gc()
    assert job.vault.verify().ok and job.vault.load("run")["stored_by_all"] == 0.5
    job.vault.delete("run@0"), job.vault.gc()
    assert not [path for path in (tmp_path / "local/packs").rglob("*") if path.is_file()]
