import pytest

from tests.storage.places import key_of, large, load, new_id, save
from treevault_schemas.checkpoints import Verified
from treevault_schemas.errors import Damaged
from treevault_schemas.refs import Ref
from treevault_storage.blobs import TRUSTED_SECONDS
from treevault_storage.documents import read_sealed
from treevault_storage.layout import RUNS, manifest_key, named_key

TREE = {"w": large(0), "v": large(1), "a": b"first", "b": b"second"}
W, PACK = key_of(TREE["w"]), key_of(b"firstsecond")

HARM = {
    "flipped": lambda place: place.flip_bit(W, -1),
    "cut short": lambda place: place.files.put(W, TREE["w"][:-1]),
    "emptied": lambda place: place.files.put(W, b""),
    "removed": lambda place: place.files.remove([W]),
}


def found(repository, full=True):
    return [(damage.ref, damage.paths) for damage in repository.verify(full).damage]


@pytest.mark.parametrize("harm", HARM)
def test_damage_is_named_spares_other_leaves_and_is_healed_by_the_next_save(
    place, repository, harm
):
    save(repository, "r", TREE)
    save(repository, "other", {"same": TREE["w"]})
    save(repository, "sound", {"v": TREE["v"]})
    assert repository.verify() == Verified(3, 3)
    HARM[harm](place)
    named = [("other@0", ("['same']",)), ("r@0", ("['w']",))]
    assert found(repository, full=False) == ([] if harm == "flipped" else named)
    assert found(repository) == found(repository, full=False) == named
    with pytest.raises(Damaged):
        load(repository, "r")
    assert load(repository, "r", only="v") == {"v": TREE["v"]}
    assert save(repository, "healer", {"x": TREE["w"]}).new_bytes == len(TREE["w"])
    assert repository.verify().ok
    assert load(repository, "r") == TREE


def test_a_failed_load_is_enough_for_the_next_save_to_heal(place, repository):
    save(repository, "r", TREE, 0)
    place.flip_bit(W)
    with pytest.raises(Damaged):
        load(repository, "r")
    save(place.open(), "r", TREE, 0, inline=True)
    assert load(repository, "r") == TREE


def test_reuse_checks_the_size_always_and_the_hash_after_a_day(place, repository, clock):
    save(repository, "r", TREE)
    place.files.put(PACK, b"first")
    assert save(repository, "r", TREE).new_bytes == len(b"firstsecond")
    place.flip_bit(W)
    clock.ahead += TRUSTED_SECONDS + 1
    assert save(repository, "r", TREE).new_bytes == len(TREE["w"])
    assert repository.verify().ok


@pytest.mark.parametrize("stored", [b"firstsecxnd", b"firstsec"])
def test_small_leaves_beside_the_damage_still_load(place, repository, stored):
    save(repository, "r", TREE)
    place.files.put(PACK, stored)
    assert found(repository) == [("r@0", ("['b']",))]
    assert load(repository, "r", only="a") == {"a": b"first"}


@pytest.mark.parametrize("harm", ["flipped", "removed", "swapped"])
def test_a_damaged_manifest_is_damage_and_the_same_save_heals_it(place, repository, harm):
    key = manifest_key(save(repository, "r", TREE, 0, tags=("prod",)).id)
    if harm == "flipped":
        place.flip_bit(key, -20)
    elif harm == "removed":
        place.files.remove([key])
    else:
        place.files.put(key, place.files.get(manifest_key(save(repository, "x", {"a": b"a"}).id)))
    with pytest.raises(Damaged, match="manifest of r@0"):
        repository.lease(new_id(), Ref("r"))
    assert [(d.ref, d.paths) for d in repository.verify().damage] == [("r@0", ())]
    assert repository.gc().blobs == 0
    save(repository, "r", TREE, 0)
    assert load(repository, "r@prod") == TREE


def test_a_checkpoint_with_a_damaged_manifest_can_be_deleted(place, repository):
    place.flip_bit(manifest_key(save(repository, "r", TREE).id))
    repository.delete(Ref("r"))
    repository.gc()
    assert (place.blobs(), place.manifests()) == (set(), set())


def test_verify_writes_a_damaged_tags_file_again(place, repository):
    save(repository, "r", TREE, 3, tags=("prod",))
    place.flip_bit(named_key(RUNS, "r"), -5)
    assert repository.verify().ok
    assert read_sealed(place.files, named_key(RUNS, "r"))["tags"] == {"prod": 3}
