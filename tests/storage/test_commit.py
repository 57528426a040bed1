import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage.places import chunk_of, cut, key_of, large, load, new_id, save, send, steps
from treevault_schemas.checkpoints import Commit
from treevault_schemas.chunks import CHUNK_SIZE, Blob, Chunk
from treevault_schemas.content import Content, encode_content
from treevault_schemas.errors import Conflict, InvalidInput, MissingBlobs, NotFound
from treevault_schemas.nodes import LIST, Node
from treevault_schemas.refs import MAX_STEP, Ref
from treevault_storage import blobs
from treevault_storage.blobs import Blobs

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
def test_equal_blobs_are_stored_once_across_runs(place, repository, inline):
    save(repository, "one", A, inline=inline)
    assert save(repository, "two", B, inline=inline).new_bytes == len(B["w"])
    assert save(repository, "two", A, inline=inline).new_bytes == 0
    assert len(place.blobs()) == 3


def test_no_step_means_the_highest_plus_one_and_latest_means_committed_last(repository):
    assert [save(repository, "r", A, step).step for step in (None, 9, 4, None, 5)] == [
        0,
        9,
        4,
        10,
        5,
    ]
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
    assert (place.manifests(), len(place.blobs())) == ({kept}, 1)


def test_saving_the_same_content_again_is_a_retry_that_applies_its_tags(place, repository):
    first = save(repository, "r", A, 1)
    save(repository, "r", B, 2)
    again = save(repository, "r", A, 1, tags=("warm",))
    assert (again.id, again.tags) == (first.id, ("warm",))
    assert repository.checkpoint(Ref("r")).step == 2
    assert len(place.manifests()) == 2


def test_same_content_does_not_depend_on_how_small_leaves_were_packed(repository):
    first = save(repository, "r", {"a": b"1", "b": b"2"}, 0)
    content, chunks = cut({"b": b"2", "a": b"1"})
    content.tree.children.reverse()
    content.tree.keys.reverse()
    assert repository.commit(new_id(), Commit("r", 0), content, chunks) == first


def test_other_content_needs_overwrite_and_on_a_tagged_step_force_too(repository):
    first = save(repository, "r", A, 1)
    with pytest.raises(Conflict, match="r@1 exists with other content; pass overwrite"):
        save(repository, "r", B, 1, force=True)
    assert save(repository, "r", B, 1, overwrite=True, tags=("prod",)).id != first.id
    with pytest.raises(Conflict, match="tagged 'prod'"):
        save(repository, "r", A, 1, overwrite=True)
    assert load(repository, "r") == B
    assert save(repository, "r", A, 1, overwrite=True, force=True).tags == ("prod",)
    assert load(repository, "r@prod") == A


def test_overwriting_with_the_same_content_replaces_the_metrics(repository):
    save(repository, "r", A, 1, metrics={"loss": 2.0})
    save(repository, "r", A, 1, metrics={"loss": 1.0}, overwrite=True)
    assert repository.checkpoint(Ref("r")).metrics == {"loss": 1.0}


def test_a_tag_set_during_an_overwrite_protects_the_step(repository, monkeypatch):
    save(repository, "r", A, 1)
    write = Blobs.write

    def tag_first(*args):
        repository.tag(Ref("r", 1), "prod")
        return write(*args)

    monkeypatch.setattr(Blobs, "write", tag_first)
    with pytest.raises(Conflict, match="tagged"):
        save(repository, "r", B, 1, overwrite=True, inline=True)
    assert load(repository, "r@prod") == A


def test_a_repeated_commit_never_makes_a_second_checkpoint(place, repository):
    upload = new_id()
    with ThreadPoolExecutor(4) as pool:
        replies = list(
            pool.map(lambda _: save(repository, "r", A, upload=upload, inline=True), range(4))
        )
    assert len({reply.id for reply in replies}) == 1
    repository.delete(Ref("r"))
    assert save(place.open(), "r", A, upload=upload) == replies[0]
    repository.gc()
    assert (steps(repository, "r"), place.blobs(), place.manifests()) == ([], set(), set())


def test_an_upload_id_used_for_another_checkpoint_is_refused(repository):
    upload = new_id()
    save(repository, "r", A, 0, upload=upload)
    for run, tree, step in [("r", B, 0), ("other", A, 0), ("r", A, 1)]:
        with pytest.raises(Conflict, match="already saved r@0"):
            save(repository, run, tree, step, upload=upload)
    with pytest.raises(Conflict, match="already saved r@0"):
        save(repository, "r", A, 0, upload=upload, metrics={"loss": 1.0})


def test_several_processes_share_an_upload(place):
    one, two, upload = place.open(), place.open(), new_id()
    content, chunks = cut(A)
    send(one, upload, chunks[:1])
    send(two, upload, chunks[1:])
    assert one.commit(upload, Commit("r"), content).new_bytes == content.nbytes
    assert load(two, "r") == A


def test_a_commit_that_lacks_blobs_leaves_nothing_and_can_be_repeated(place, repository):
    (content, chunks), upload = cut(A), new_id()
    repository.missing(upload, content.blobs)
    with pytest.raises(MissingBlobs, match="lacks 2"):
        repository.commit(upload, Commit("r"), content)
    with pytest.raises(NotFound):
        repository.checkpoint(Ref("r"))
    assert not place.manifests()
    repository.put(upload, chunks)
    assert repository.commit(upload, Commit("r"), content).step == 0


def test_a_commit_checks_the_files_of_blobs_that_it_never_asked_about(place, repository):
    save(repository, "r", A)
    assert repository.commit(new_id(), Commit("copy"), cut(A)[0]).new_bytes == 0
    place.files.remove([key_of(A["w"])])
    with pytest.raises(MissingBlobs):
        repository.commit(new_id(), Commit("copy"), cut(A)[0])


@pytest.mark.parametrize("planes", [0, 4])
def test_bytes_that_fail_their_hash_are_refused_and_poison_nothing(repository, planes):
    blob = chunk_of(A["w"]).blob
    for data in (B["w"], bytearray(B["w"]), b"short"):
        with pytest.raises(InvalidInput, match="another hash or size"):
            repository.put(new_id(), [Chunk(blob, data, planes)])
    assert repository.missing(new_id(), [blob]) == [blob]
    save(repository, "r", A)
    with pytest.raises(InvalidInput, match="another hash or size"):
        repository.put(new_id(), [Chunk(blob, B["w"], planes)])
    assert load(repository, "r") == A


def test_what_is_hashed_is_what_is_written_though_the_array_changes(repository, monkeypatch):
    data, checked = bytearray(A["w"]), blobs._checked

    def meddle(*args):
        for piece in checked(*args):
            data[0] ^= 1
            yield piece

    monkeypatch.setattr(blobs, "_checked", meddle)
    repository.put(new_id(), [chunk_of(data)])
    assert save(repository, "r", {"w": A["w"]}).new_bytes == 0
    assert load(repository, "r") == {"w": A["w"]}


def test_a_wrong_size_for_a_stored_blob_harms_nothing(repository):
    save(repository, "r", A)
    lie = Blob(chunk_of(A["w"]).blob.hash, 70_000)
    assert repository.missing(new_id(), [lie]) == [lie]
    content, _ = cut({"w": large(0, 70_000)})
    content.tree.children[0].data = (lie,)
    with pytest.raises(MissingBlobs):
        repository.commit(new_id(), Commit("r"), content)
    assert save(repository, "r", A).new_bytes == 0


def test_malformed_ids_and_hashes_are_refused(place, repository):
    with pytest.raises(InvalidInput, match="32 hex digits"):
        repository.missing("../x", [])
    with pytest.raises(InvalidInput, match="no blob hash"):
        repository.put(new_id(), [Chunk(Blob("../../outside", 1), b"x")])
    repository.renew("\0")
    repository.release("\0")
    assert not place.blobs()


def test_a_stored_tree_is_read_whatever_limits_it_was_saved_under(repository):
    tree = 1
    for _ in range(100):
        tree = Node(LIST, [tree])
    repository.commit(new_id(), Commit("deep"), Content(tree))
    assert encode_content(repository.manifest(Ref("deep")).content) == encode_content(Content(tree))
