import builtins
import errno
import os

import pytest

from tests.storage.places import chunk_of, delete, large, load, manifest_chunk, new_id, save
from treevault_schemas.errors import Damaged, RepositoryError, StorageFull, Unreadable
from treevault_schemas.runs.refs import Ref
from treevault_schemas.runs.reports import Verified
from treevault_storage.backends import directory as local
from treevault_storage.layout import our_keys, pack_key
from treevault_storage.packs.integrity import TRUSTED_FOR
from treevault_storage.packs.usage import get_pack, put_pack

TREE = {"w": large(0), "v": large(1), "a": b"first", "b": b"second"}

HARM = {
    "flipped": lambda place, key: place.flip_bit(key, 9),
    "cut short": lambda place, key: place.put(key, TREE["w"][:-1]),
    "emptied": lambda place, key: place.put(key, b""),
    "removed": lambda place, key: place.files.remove([key]),
}


def found(repository, full=True):
    return [(damage.ref, damage.paths) for damage in repository.verify(full).damage]


def rot(place, repository, chunk):
    """Flip a bit in a way that the file's stamp does not show."""
    place.flip_in(chunk)
    if known := repository._opened.trust._checked.get(chunk.pack):
        known.stamp = place.files.stat(pack_key(chunk.pack)).stamp

    def hide(records):
        pack = get_pack(records, chunk.pack)
        pack.stamp = place.files.stat(pack.file).stamp
        put_pack(records, chunk.pack, pack)

    repository._log.change(hide)


@pytest.mark.parametrize("harm", HARM)
def test_damage_is_named_spares_other_leaves_and_is_healed_by_the_next_save(
    place, repository, harm
):
    save(repository, "other", {"same": TREE["w"]})
    save(repository, "r", TREE)
    save(repository, "sound", {"v": TREE["v"]})
    assert repository.verify() == Verified(3, 5)
    HARM[harm](place, pack_key(chunk_of(repository, "r", "w").pack))
    named = [("other@0", ("['same']",)), ("r@0", ("['w']",))]
    assert found(repository, full=False) == found(repository) == named
    with pytest.raises(Damaged):
        load(repository, "r")
    assert load(repository, "r", only="v") == {"v": TREE["v"]}
    save(repository, "healer", {"x": TREE["w"]})
    assert repository.verify().ok
    assert load(place.open(), "r") == TREE


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("run", ["old", "new"])
@pytest.mark.parametrize("inline", [False, True])
def test_a_save_that_returned_is_loadable_though_nothing_had_met_the_damage(
    place, repository, harm, run, inline
):
    save(repository, "old", TREE)
    HARM[harm](place, pack_key(chunk_of(repository, "old", "w").pack))
    save(repository, run, TREE, inline=inline)
    assert load(place.open(), run) == TREE


@pytest.mark.parametrize("how", ["a failed load", "verify", "a day"])
def test_rot_that_no_stamp_shows_is_found_before_reuse(place, repository, clock, how):
    save(repository, "r", TREE, 0)
    rot(place, repository, chunk_of(repository, "r", "w"))
    assert found(repository, full=False) == []
    if how == "a failed load":
        with pytest.raises(Damaged):
            load(repository, "r")
    elif how == "verify":
        assert found(repository) == found(repository, full=False) == [("r@0", ("['w']",))]
    else:
        clock.ahead += TRUSTED_FOR / 1e6 + 1
    save(repository, "r", TREE)
    assert load(repository, "r@1") == load(repository, "r@0") == TREE


def test_a_rewrite_does_not_vouch_for_a_pack_that_had_changed(place, repository):
    save(repository, "r", TREE)
    save(repository, "kept", {"w": TREE["w"]})
    place.flip_in(chunk_of(repository, "r", "w"))
    delete(repository, "r"), repository.gc()
    save(repository, "new", {"w": TREE["w"]})
    assert load(repository, "new") == {"w": TREE["w"]}


def test_a_file_that_was_only_touched_is_hashed_once_and_then_trusted(directory, monkeypatch):
    save(repository := directory.open(), "r", TREE)
    for key in directory.packs():
        os.utime(f"{directory.location}/{key}", (1, 1))
    assert save(repository, "r", TREE).new_bytes == 0
    monkeypatch.setattr("treevault_storage.packs.reader.read_chunks", None)
    assert save(repository, "r", TREE).new_bytes == 0


def test_small_leaves_beside_the_damage_still_load(place, repository):
    save(repository, "r", TREE)
    place.flip_in(chunk_of(repository, "r", "b"), 4)
    assert found(repository) == [("r@0", ("['b']",))]
    assert load(repository, "r", only="a") == {"a": b"first"}


def test_a_rewritten_pack_is_read_though_one_copy_of_its_index_is_damaged(place, repository):
    save(repository, "r", TREE), save(repository, "kept", {"v": TREE["v"]})
    delete(repository, "r"), repository.gc()
    (key,) = our_keys(place.files, "repacked")
    place.flip_bit(key, -30)
    assert repository._opened.packs.index(chunk_of(repository, "kept", "v").pack, key, fresh=True)
    assert load(place.open(), "kept") == {"v": TREE["v"]}


@pytest.mark.parametrize("harm", ["flipped", "removed", "swapped"])
def test_a_damaged_manifest_is_damage_and_the_same_save_heals_it(place, repository, harm):
    save(repository, "r", TREE, 0, tags=("prod",))
    key = pack_key(manifest_chunk(repository, "r").pack)
    if harm == "swapped":
        save(repository, "x", {"a": b"a"})
        place.put(key, place.files.get(pack_key(manifest_chunk(repository, "x").pack)))
    else:
        HARM[harm](place, key)
    with pytest.raises(Damaged, match="manifest of r@0"):
        repository.lease(new_id(), Ref("r"))
    assert found(repository) == [("r@0", ())]
    assert repository.gc().blobs == 0
    save(repository, "r", TREE, 0)
    assert load(repository, "r@prod") == TREE


def test_a_checkpoint_with_a_damaged_manifest_can_be_deleted(place, repository):
    save(repository, "r", TREE)
    place.flip_in(manifest_chunk(repository, "r"))
    delete(repository, "r")
    repository.gc()
    assert place.packs() == []


@pytest.mark.parametrize("inline", [False, True])
def test_on_a_directory_a_process_hashes_what_it_has_not_seen_before_reusing_it(directory, inline):
    save(first := directory.open(), "r", TREE)
    rot(directory, first, chunk_of(first, "r", "w"))
    save(directory.open(), "new", TREE, inline=inline)
    assert load(directory.open(), "new") == load(directory.open(), "r") == TREE


def test_a_process_does_not_read_again_what_it_has_loaded(directory, monkeypatch):
    tree = {"w": TREE["w"], "v": TREE["v"]}
    save(directory.open(), "r", tree)
    resumed = directory.open()
    assert load(resumed, "r") == tree
    read, damaged = [], type(resumed._opened.packs).damaged
    monkeypatch.setattr(
        type(resumed._opened.packs), "damaged", lambda p, c: read.extend(c) or damaged(p, c)
    )
    assert save(resumed, "r", tree).new_bytes == 0
    assert [chunk for chunk in read if chunk.size == len(TREE["w"])] == []


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
def test_a_pack_that_cannot_be_read_for_a_while_is_neither_mended_nor_removed(
    directory, monkeypatch, code
):
    def failing(path, *args):
        if path == f"{directory.location}/{key}":
            raise OSError(code, os.strerror(code), path)
        return builtins.open(path, *args)

    save(repository := directory.open(), "r", TREE, tags=("prod",))
    before = directory.files.get(key := pack_key(chunk_of(repository, "r", "w").pack))
    with monkeypatch.context() as patch:
        patch.setattr(local, "open", failing, raising=False)
        with pytest.raises(Unreadable, match=key):
            load(repository, "r")
        save(repository, "r", near := TREE | {"v": b"\0" + TREE["v"][1:]})
        assert load(repository, "r") == near
        (damage,) = repository.verify().damage
        assert damage.ref == "r@0" and "cannot be read now" in damage.cause
        repository.gc()
    assert directory.files.get(key) == before
    assert load(repository, "r@prod") == TREE and repository.verify().ok


def test_a_pack_that_seemed_gone_when_it_was_mended_is_kept_when_it_comes_back(place, repository):
    save(repository, "r", TREE)
    before = place.files.get(key := pack_key(chunk_of(repository, "r", "w").pack))
    place.files.remove([key])
    save(repository, "other", {"w": TREE["w"]})
    place.put(key, before)
    repository.gc()
    assert place.files.get(key) == before and load(place.open(), "r") == TREE


def test_a_write_that_fails_gives_up_its_whole_file(directory, monkeypatch):
    """NFS reports a full disk at a later write, and the earlier ones have left holes."""
    repository, calls, pwrite = directory.open(), [], os.pwrite
    repository.set_retention("r", {"keep_last": 1})
    save(repository, "r", TREE)

    def late(file, data, offset):
        if "/packs/" in os.readlink(f"/proc/self/fd/{file}"):
            calls.append(offset)
            if len(calls) == 1:
                return len(data)
            if len(calls) == 2:
                raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(file, data, offset)

    monkeypatch.setattr(os, "pwrite", late)
    with pytest.raises((StorageFull, RepositoryError)):
        save(repository, "r", {"w": large(7)})
    assert load(repository, "r") == TREE and repository.verify().ok
