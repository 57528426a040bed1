import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage.places import (
    chunk_of,
    commit,
    cut,
    delete,
    hashes_of,
    large,
    load,
    new_id,
    save,
    send,
    steps,
)
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Piece, Span, chunk_hash
from treevault_schemas.errors import Conflict, InvalidInput, MissingChunks, NotFound
from treevault_schemas.manifest.content import Content, encode_content
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.runs.refs import MAX_STEP, Ref
from treevault_schemas.tree.arrays import Shard, Sharded
from treevault_schemas.tree.nodes import LIST, Node
from treevault_storage.layout import pack_key
from treevault_storage.packs import encoder

A = {"w": large(1), "b": b"bias"}
B = {"w": large(2), "b": b"bias"}


def test_a_checkpoint_comes_back_after_reopening(place):
    tree = {"w": large(0, CHUNK_SIZE + 5), "a": b"small", "b": b"leaves"}
    meta = {"git": "3f2a", 7: [b"\0", None], "nul": "\0\ud800"}
    saved = save(place.open(), "gpt2", tree, 5, metrics={"loss": -math.inf}, meta=meta, tags=("x",))
    place.close()
    repository = place.open()
    assert repository.checkpoint(Ref("gpt2")) == saved
    assert (saved.meta, saved.metrics, saved.tags) == (meta, {"loss": -math.inf}, ("x",))
    assert saved.nbytes == saved.new_bytes == CHUNK_SIZE + 16
    assert load(repository, "gpt2@x") == tree


@pytest.mark.parametrize("inline", [False, True])
def test_equal_chunks_are_stored_once_across_runs(place, repository, inline):
    save(repository, "one", A | {"twin": A["w"]}, inline=inline)
    assert save(repository, "two", B, inline=inline).new_bytes == len(B["w"])
    assert save(place.open(), "two", A, inline=inline).new_bytes == 0
    assert place.large_chunks() == hashes_of(A, B)


def test_an_unchanged_tree_adds_no_pack(place, repository):
    save(repository, "r", A)
    packs = place.packs()
    save(repository, "r", A), save(repository, "other", A)
    assert place.packs() == packs


@pytest.mark.parametrize("run", ["r", "other"])
def test_a_small_array_put_before_a_thousand_stores_only_itself(repository, run):
    tree = {str(n): large(n, 400) for n in range(1000)}
    save(repository, "r", tree)
    assert save(repository, run, {"new": b"new", **tree}).new_bytes == 3


def test_no_step_means_the_highest_plus_one_and_latest_means_committed_last(repository):
    taken = [save(repository, "r", A, step).step for step in (None, 9, 4, None, 5)]
    assert taken == [0, 9, 4, 10, 5]
    assert repository.checkpoint(Ref("r")).step == 5
    save(repository, "r", A, MAX_STEP)
    with pytest.raises(Conflict, match="highest step"):
        save(repository, "r", A)


def test_concurrent_saves_without_a_step_get_different_steps(place):
    repositories = [place.open(), place.open()]

    def work(n):
        return save(repositories[n % 2], "r", {"n": b"%d" % n}, inline=True).step

    with ThreadPoolExecutor(8) as pool:
        taken = list(pool.map(work, range(32)))
    assert sorted(taken) == list(range(32))
    assert all(load(repositories[0], f"r@{s}") == {"n": b"%d" % n} for n, s in enumerate(taken))


@pytest.mark.parametrize("overwrite", [False, True])
def test_saves_that_race_for_one_step_leave_one_checkpoint(place, repository, overwrite):
    start = threading.Barrier(6)

    def work(n):
        start.wait()
        try:
            return save(repository, "r", {"n": b"%d" % n}, 0, inline=True, overwrite=overwrite).id
        except Conflict:
            return None

    with ThreadPoolExecutor(6) as pool:
        ids = list(pool.map(work, range(6)))
    assert ids.count(None) == (0 if overwrite else 5)
    kept = repository.checkpoint(Ref("r", 0)).id
    assert load(repository, "r") == {"n": b"%d" % ids.index(kept)}
    repository.gc()
    assert len(place.packs()) == 1


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_same_content_only_merges_its_labels_and_never_moves_latest(repository, overwrite):
    repository.set_retention("r", {"keep_last": 2})
    first = save(repository, "r", A, 1, metrics={"loss": 2.0, "acc": 0.5}, meta={"a": 1})
    save(repository, "r", B, 2)
    labels = {"metrics": {"loss": 1.0, "mmlu": 0.3}, "meta": {"b": 2}, "tags": ("warm",)}
    again = save(repository, "r", A, 1, overwrite=overwrite, **labels)
    assert (again.id, again.tags, again.meta) == (first.id, ("warm",), {"a": 1, "b": 2})
    assert again.metrics == {"loss": 1.0, "acc": 0.5, "mmlu": 0.3}
    assert repository.checkpoints("r").items[0] == again
    assert (repository.checkpoint(Ref("r")).step, repository.trash()) == (2, [])


def test_same_content_does_not_depend_on_how_it_is_stored(repository):
    tree = {"w": bytes(70_000)}
    first = save(repository, "r", tree, 0, width=4)
    repository._log.change(lambda r: [r.put(f"hint/{key}", None) for key in r.keys("hint/")])
    assert save(repository, "r", tree, 0, inline=True).id == first.id


def test_other_content_needs_overwrite_and_on_a_tagged_step_force_too(repository):
    first = save(repository, "r", A, 1)
    with pytest.raises(
        Conflict, match=r"r@1 exists with other content.*`rollback`.*pass overwrite"
    ):
        save(repository, "r", B, 1, force=True)
    assert save(repository, "r", B, 1, overwrite=True, tags=("prod",)).id != first.id
    with pytest.raises(Conflict, match="tagged 'prod'"):
        save(repository, "r", A, 1, overwrite=True)
    assert load(repository, "r") == B
    assert save(repository, "r", A, 1, overwrite=True, force=True).tags == ("prod",)
    assert load(repository, "r@prod") == A


def test_a_tag_set_during_an_overwrite_protects_the_step(repository):
    save(repository, "r", A, 1)
    content = send(repository, upload := new_id(), B)
    repository.tag(Ref("r", 1), "prod")
    with pytest.raises(Conflict, match="tagged"):
        commit(repository, upload, content, "r", 1, overwrite=True)
    assert load(repository, "r@prod") == A


def test_a_repeated_commit_never_makes_a_second_checkpoint(place, repository):
    upload = new_id()
    with ThreadPoolExecutor(4) as pool:
        replies = list(
            pool.map(lambda _: save(repository, "r", A, upload=upload, inline=True), range(4))
        )
    assert len({reply.id for reply in replies}) == 1
    delete(repository, "r")
    assert save(place.open(), "r", A, upload=upload) == replies[0]
    repository.gc()
    assert (steps(repository, "r"), place.packs()) == ([], [])


def test_an_upload_id_used_for_another_checkpoint_is_refused(repository):
    upload = new_id()
    save(repository, "r", A, 0, upload=upload)
    for run, tree, step in [("r", B, 0), ("other", A, 0), ("r", A, 1)]:
        with pytest.raises(Conflict, match=r"already saved.*r@0"):
            save(repository, run, tree, step, upload=upload)
    with pytest.raises(Conflict, match=r"already saved.*r@0"):
        save(repository, "r", A, 0, upload=upload, metrics={"loss": 1.0})


def test_several_processes_share_an_upload(place):
    one, two, upload = place.open(), place.open(), new_id()
    content = send(one, upload, {"w": A["w"]})
    content.tree.children += send(two, upload, {"b": A["b"]}).tree.children
    content = Content(Node(content.tree.type, content.tree.children, ["w", "b"]))
    assert commit(one, upload, content).new_bytes == content.nbytes
    assert load(two, "r") == A


def test_a_commit_that_lacks_chunks_leaves_nothing_and_can_be_repeated(place, repository):
    content = send(repository, upload := new_id(), A)
    place.files.remove(place.packs())
    with pytest.raises(MissingChunks, match="save again"):
        commit(repository, upload, content)
    with pytest.raises(NotFound):
        repository.checkpoint(Ref("r"))
    assert commit(repository, upload, send(repository, upload, A)).step == 0
    assert load(repository, "r") == A


def test_a_commit_cannot_take_the_pack_of_another_upload(repository):
    content = send(repository, new_id(), A)
    with pytest.raises(MissingChunks):
        commit(repository, new_id(), content)


def test_a_commit_checks_the_files_of_chunks_that_it_never_asked_about(place, repository):
    save(repository, "r", A)
    content = repository.manifest(Ref("r")).content
    assert commit(repository, new_id(), content, "copy").new_bytes == 0
    place.files.remove([pack_key(chunk_of(repository, "r", "w").pack)])
    with pytest.raises(MissingChunks):
        commit(repository, new_id(), content, "copy")


@pytest.mark.parametrize("lie", [{"hash": "0" * 64}, {"offset": 4}, {"offset": 10**6}])
@pytest.mark.parametrize("committed", [False, True])
def test_a_chunk_that_is_not_what_its_pack_holds_is_refused(repository, lie, committed):
    if committed:
        save(repository, "first", A)
    content = send(repository, upload := new_id(), A)
    array = content.tree.children[0]
    array.data = (array.data[0]._replace(**lie),)
    with pytest.raises((InvalidInput, MissingChunks), match="pack"):
        commit(repository, upload, content)
    assert steps(repository, "r") == []


@pytest.mark.parametrize("compress", [False, True])
def test_bytes_that_fail_their_hash_are_refused_and_poison_nothing(repository, compress):
    for _ in range(2):  # Before the right ones are stored, and after.
        for data in (B["w"], bytearray(B["w"]), b"short"):
            piece = Piece(data, 1, compress, hash=chunk_hash(A["w"]))
            with pytest.raises(InvalidInput, match="another hash"):
                repository.upload(new_id()).put([piece])
        save(repository, "r", A)
        assert load(repository, "r") == A


@pytest.mark.parametrize("seems_stored", [False, True])
def test_what_is_hashed_is_what_is_written_though_the_array_changes(
    repository, monkeypatch, seems_stored
):
    save(repository, "other", B)
    data, upload, hashed = bytearray(A["w"]), repository.upload(new_id()), []

    def meddle(given):
        hashed.append(chunk_hash(given))
        data[0] ^= 1
        return hashed[-1]

    if seems_stored:
        upload.put([Piece(B["w"])])
    monkeypatch.setattr(encoder, "chunk_hash", meddle)
    piece = Piece(memoryview(data), volatile=True)
    if seems_stored:  # Then it is hashed where it lies, and the copy is found to differ.
        with pytest.raises(InvalidInput, match="an array changed"):
            upload.put([piece])
    else:
        (chunk,) = upload.put([piece])
        upload.flush()
        assert repository._opened.packs.read(chunk) == A["w"] and len(hashed) == 1
    upload.close()


def test_malformed_ids_are_refused(place, repository):
    with pytest.raises(InvalidInput, match="32 hex digits"):
        repository.upload("../x")
    with pytest.raises(InvalidInput, match="not the id of a pack"):
        repository.fetch([(Span("../treevault.json", 0, 1), memoryview(bytearray(1)))])
    with pytest.raises(InvalidInput, match="did not come with the commit"):
        commit(repository, new_id(), cut(A)[0])
    repository.renew("\0")
    repository.release("\0")
    assert not place.packs()


def test_a_stored_tree_is_read_whatever_limits_it_was_saved_under(repository):
    tree = 1
    for _ in range(100):
        tree = Node(LIST, [tree])
    commit(repository, new_id(), Content(tree), "deep")
    assert encode_content(repository.manifest(Ref("deep")).content) == encode_content(Content(tree))


def test_an_array_whose_shards_do_not_cover_it_is_refused_and_retention_keeps_the_last(repository):
    repository.set_retention("r", {"keep_last": 1})
    save(repository, "r", A)
    content = send(repository, upload := new_id(), B)
    array = content.tree.children[0]
    half = Shard((0,), array.form.shape, array.data)
    array.form, array.data = array.form._replace(shape=(2 * len(B["w"]),)), Sharded((half,), (), ())
    with pytest.raises(InvalidInput, match=r"\['w'\] is only a part of a sharded array"):
        commit(repository, upload, content)
    assert load(repository, "r") == A


def test_a_fine_tune_logs_little_however_many_packs_its_base_has(directory, monkeypatch):
    monkeypatch.setattr("treevault_storage.packs.writer.PACK_SIZE", 1)
    repository, base = directory.open(), {str(n): large(n) for n in range(100)}
    content, pieces = cut(base)
    upload = repository.upload(new_id())
    content.place_inline([upload.put([piece])[0] for piece in pieces])
    upload.commit(Commit("base"), content)
    assert len(directory.packs()) > 100
    repository.set_retention("tuned", {"keep_last": 1})
    for step in range(3):
        save(repository, "tuned", base | {"adapter": large(-step - 1)})
    assert directory.files.stat(directory.entries()[-1]).size < 10_000
