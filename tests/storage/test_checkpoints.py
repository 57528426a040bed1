import pytest

from tests.storage.places import delete, large, load, save, steps
from treevault_schemas.errors import Conflict, InvalidInput, NotFound
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.types import Description

TREE = {"w": b"weights"}


def test_what_is_not_found_comes_with_a_hint(repository):
    save(repository, "gpt2", TREE, 100, tags=("prod",))
    for ref, hint in [
        (Ref("gtp2"), "did you mean 'gpt2'"),
        (Ref("gpt2", 10), "no step 10; it has 100"),
        (Ref("gpt2", "prdo"), "did you mean 'prod'"),
    ]:
        for call in (repository.checkpoint, repository.manifest, lambda r: repository.delete([r])):
            with pytest.raises(NotFound, match=hint):
                call(ref)


def test_a_tag_moves_and_can_be_set_through_any_ref(repository):
    save(repository, "r", TREE, 1, tags=("a",))
    save(repository, "r", TREE, 2)
    assert repository.tag(Ref("r", "a"), "b").tags == ("a", "b")
    assert repository.tag(Ref("r"), "a").step == 2
    assert [found.tags for found in repository.checkpoints("r").items] == [("b",), ("a",)]
    repository.untag("r", "b")
    with pytest.raises(NotFound, match="no tag 'b'"):
        repository.untag("r", "b")
    with pytest.raises(InvalidInput):
        repository.tag(Ref("r"), "latest")


def test_deleting_a_tagged_checkpoint_needs_force_and_takes_its_tags(repository):
    save(repository, "r", TREE, 1, tags=("prod",))
    with pytest.raises(Conflict, match="tagged 'prod'; pass force"):
        delete(repository, "r@1")
    delete(repository, "r@prod", force=True)
    assert repository.runs().items == []
    assert save(repository, "r", TREE, 1).tags == ()


def test_lists_are_paged_in_the_same_order_everywhere(repository):
    names = ["B", "_", "a", "a b", "ab", "é", "😀"]
    for step, name in enumerate(reversed(names)):
        save(repository, name, TREE, 1000, inline=True)
        save(repository, "a", TREE, 7 * step, tags=(f"t{step}",), inline=True)

    def pages(ask):
        found = [ask(None)]
        while found[-1].next:
            found.append(ask(found[-1].next))
        return [item for page in found for item in page.items], len(found)

    runs, count = pages(lambda after: repository.runs(after, 3))
    assert ([run.name for run in runs], count) == (names, 3)
    found, count = pages(lambda after: repository.checkpoints("a", after, 4))
    assert [(c.step, c.tags) for c in found] == [(7 * n, (f"t{n}",)) for n in range(7)] + [
        (1000, ())
    ]
    assert count == 2
    assert steps(repository, "none") == []
    for after, limit in [("x", 1), ("9" * 19, 1), (None, 0)]:
        with pytest.raises(InvalidInput):
            repository.checkpoints("a", after, limit)


def test_a_run_counts_its_bytes_with_and_without_sharing(repository):
    size = len(large(0))
    save(repository, "other", {"a": large(0)})
    save(repository, "r", {"a": large(0), "b": large(1)}, 5)
    last = save(repository, "r", {"a": large(0), "b": large(2)}, 3)
    run = repository.runs("other").items[0]
    assert (run.checkpoints, run.latest_step, run.updated) == (2, 3, last.created)
    assert (run.nbytes, run.stored_bytes) == (4 * size, 3 * size)
    delete(repository, "r")
    for _ in range(2):  # Counted when asked, and then by gc.
        run = repository.runs("other").items[0]
        assert (run.latest_step, run.nbytes, run.stored_bytes) == (5, 2 * size, 2 * size)
        repository.gc()


def test_names_stay_text(place, repository):
    name = "'); DROP TABLE runs; -- :run %s \\..\\"
    save(repository, name, TREE, tags=(name,))
    assert load(repository, f"{name}@{name}") == TREE
    assert all("DROP" not in key for key in place.files.keys("log") + place.packs())


def test_types_are_kept_and_built_in_ones_cannot_change(place, repository):
    repository.put_type("demo.State", Description("dataclass", ("step",)))
    repository.put_type("demo.State", Description("dataclass", ("step", "params")))
    with pytest.raises(InvalidInput, match="built-in"):
        repository.put_type("builtins.list", Description("mapping"))
    assert place.open().types() == {"demo.State": Description("dataclass", ("step", "params"))}
