"""The repository against a plain model of runs, under any order of calls."""

import math
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import count

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.storage.places import LONG, Place, contents, hashes_of, large, new_id, read, save
from tests.storage.services import MEMORY
from treevault_schemas.errors import Conflict, InvalidInput, NotFound
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.runs.listing import Search
from treevault_schemas.runs.refs import Ref
from treevault_schemas.runs.retention import Retention
from treevault_storage.recover import recover

RUNS, STEPS, TAGS = st.sampled_from("aab"), st.integers(0, 4), st.sampled_from("xy")
TREES = st.builds(
    lambda a, b: {"a": large(a), "b": b"%d" % b}, st.integers(0, 2), st.integers(0, 1)
)
LOSSES = st.sampled_from([None, math.nan, 1.0, 2.0, math.inf])
COUNTS = st.none() | st.integers(1, 3)
POLICIES = st.builds(
    Retention, COUNTS, COUNTS, COUNTS, st.just("loss"), st.sampled_from(["min", "max"])
)
TICKS = count()


@dataclass(frozen=True)
class Saved:
    tree: dict
    loss: float | None
    order: int = field(default_factory=TICKS.__next__)
    id: int = field(default_factory=TICKS.__next__)
    spared: bool = False


@dataclass
class Deleted:
    saved: dict
    tags: dict
    policy: Retention | None = None
    successor: int | None = None
    bumped: tuple | None = None
    run: int = 0
    joined: frozenset = frozenset()
    time: int = field(default_factory=TICKS.__next__)


@dataclass
class Run:
    saved: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    policy: Retention = field(default_factory=Retention)
    trash: list = field(default_factory=list)
    id: int = field(default_factory=TICKS.__next__)
    joined: frozenset = frozenset()
    automatic: list = field(default_factory=list)

    def owns(self, deleted):
        return deleted.run in {self.id, *self.joined}

    def order(self):
        return sorted(self.saved, key=lambda step: self.saved[step].order)

    def ranked(self, mode):
        losses = {s: self.saved[s].loss for s in self.order()}
        numbers = [s for s, loss in losses.items() if loss is not None and not math.isnan(loss)]
        return sorted(numbers, key=losses.get, reverse=mode == "max")

    def expired(self, policy):
        order = self.order()
        if not (order and policy.has_rules):
            return []
        last = policy.keep_last or 1
        kept = {*sorted(order)[-last:], *order[-last:]}
        kept |= {*self.tags.values(), *self.ranked(policy.mode)[: policy.keep_best or 0]}
        kept |= {step for step in order if policy.keep_every and step % policy.keep_every == 0}
        return sorted(set(order) - kept)

    def due(self):
        waits = self.policy.keep_best and not self.ranked("min")
        return [] if waits else self.expired(self.policy)

    def retain(self):
        gone = self.due()
        self.remove([step for step in gone if self.saved[step].spared], automatic=True)
        self.saved = {step: item for step, item in self.saved.items() if step not in gone}

    def remove(self, steps, keep_tags=False, automatic=False, **more):
        tags = {tag: at for tag, at in self.tags.items() if at in steps}
        if steps:
            saved = {step: self.saved.pop(step) for step in steps}
            self.trash.append(Deleted(saved, tags, run=self.id, **more))
            if automatic:
                kept = [d for d in self.trash if d.time in self.automatic] + self.trash[-1:]
                self.automatic = [d.time for d in kept[-3:]]
                self.trash = [d for d in self.trash if d not in kept[:-3]]
        if not keep_tags:
            self.tags = {tag: at for tag, at in self.tags.items() if tag not in tags}

    def put(self, step, item):
        if step in self.saved:
            self.remove([step], keep_tags=True, automatic=True, successor=item.id)
        self.saved[step] = item

    def take_tag(self, tag):
        if (step := self.tags.pop(tag, None)) is not None:
            self.saved[step] = replace(self.saved[step], spared=True)


def raising(*cases):
    """Expect the error of the first (condition, error) that holds."""
    error = next((error for condition, error in cases if condition), None)
    return pytest.raises(error) if error else nullcontext()


def metrics(loss):
    return {} if loss is None else {"loss": loss}


class Machine(RuleBasedStateMachine):
    def __init__(self, place):
        super().__init__()
        self.place, self.repository = place, place.open()
        self.runs, self.leases = {"a": Run(), "b": Run()}, []
        for step in range(3):
            self.save_next("a", {"a": large(step), "b": b"0"}, 3.0 - step, False)

    def teardown(self):
        self.place.close()

    @rule(name=RUNS, tree=TREES, loss=LOSSES, inline=st.booleans())
    def save_next(self, name, tree, loss, inline):
        step = max((run := self.runs[name]).saved, default=-1) + 1
        assert save(self.repository, name, tree, metrics=metrics(loss), inline=inline).step == step
        run.put(step, Saved(tree, loss))
        run.retain()

    @rule(
        name=RUNS,
        step=STEPS,
        tree=TREES,
        loss=LOSSES,
        tags=st.lists(TAGS, max_size=1),
        overwrite=st.booleans(),
        force=st.booleans(),
    )
    def save_at(self, name, step, tree, loss, tags, overwrite, force):
        run = self.runs[name]
        old, tagged = run.saved.get(step), step in run.tags.values()
        refused = old and old.tree != tree and not (overwrite and (force or not tagged))
        with raising((refused, Conflict)):
            options = {"metrics": metrics(loss), "overwrite": overwrite, "force": force}
            save(self.repository, name, tree, step, tags=tuple(tags), **options)
            if old and old.tree == tree:
                run.saved[step] = replace(old, loss=old.loss if loss is None else loss)
            else:
                run.put(step, Saved(tree, loss))
            run.tags.update(dict.fromkeys(tags, step))
            if not old:
                run.retain()

    @rule(name=RUNS, step=STEPS, force=st.booleans())
    def delete(self, name, step, force):
        run = self.runs[name]
        protected = step in run.tags.values() and not force
        with raising((step not in run.saved, NotFound), (protected, Conflict)):
            self.repository.delete([Ref(name, step)], force)
            run.remove([step])

    @rule(name=RUNS, force=st.booleans())
    def delete_run(self, name, force):
        run = self.runs[name]
        with raising((not run.saved, NotFound), (run.tags and not force, Conflict)):
            self.repository.delete_run(name, force)
            run.remove(sorted(run.saved), policy=run.policy, joined=run.joined)
            self.runs[name] = Run(trash=run.trash)

    @rule(name=RUNS, step=STEPS, force=st.booleans())
    def rollback(self, name, step, force):
        run = self.runs[name]
        protected = any(at > step for at in run.tags.values()) and not force
        with raising((step not in run.saved, NotFound), (protected, Conflict)):
            self.repository.rollback(Ref(name, step), force)
            target, bumped = run.saved[step], None
            if [s for s in run.order() if s <= step][-1] != step:
                run.saved[step] = replace(target, order=next(TICKS))
                bumped = step, target.order, run.saved[step].order
            run.remove([s for s in sorted(run.saved) if s > step], bumped=bumped)
            assert self.repository.checkpoint(Ref(name)).step == step

    @rule(name=RUNS, step=st.none() | STEPS, force=st.booleans())
    def undelete(self, name, step, force):
        run = self.runs[name]
        found = [d for d in run.trash if step is None or step in d.saved]
        deleted = found[-1] if found else Deleted({}, {})
        steps = list(deleted.saved) if step is None else [step]
        occupied = [s for s in steps if s in run.saved]
        swap = occupied and run.saved[occupied[0]].id == deleted.successor
        refused = occupied and not force and not (swap and occupied[0] not in run.tags.values())
        joins = deleted.policy and (step is None or not run.saved) and not run.owns(deleted)
        taken = joins and run.saved and min(run.saved) <= max(steps)
        with raising((not found, NotFound), (taken or refused, Conflict)):
            self.repository.undelete(Ref(name, "latest" if step is None else step), force)
            if joins:
                run.joined |= {deleted.run, *deleted.joined}
            back = {s: replace(deleted.saved.pop(s), spared=True) for s in steps}
            run.remove(occupied, keep_tags=True, successor=back[steps[0]].id)
            if not deleted.saved:
                run.trash = [d for d in run.trash if d is not deleted]
            if not deleted.saved and run.owns(deleted):
                if run.policy == Retention() and deleted.policy not in (None, Retention()):
                    run.policy = deleted.policy
                    run.saved = {s: replace(item, spared=True) for s, item in run.saved.items()}
                at, before, after = deleted.bumped or (None, 0, 0)
                if at in run.saved and run.saved[at].order == after:
                    run.saved[at] = replace(run.saved[at], order=before)
            run.saved |= back
            run.tags = {tag: at for tag, at in deleted.tags.items() if at in back} | run.tags

    @rule(name=RUNS, step=STEPS, to=RUNS)
    def fork(self, name, step, to):
        run, new = self.runs[name], self.runs[to]
        with raising((step not in run.saved, NotFound), (new.saved, Conflict)):
            assert self.repository.fork(Ref(name, step), to).parent == f"{name}@{step}"
            new.saved[step] = Saved(run.saved[step].tree, run.saved[step].loss)

    @rule(name=RUNS, to=RUNS)
    def rename(self, name, to):
        run, former = self.runs[name], self.runs[to]
        with raising((not run.saved, NotFound), (former.saved, Conflict)):
            self.repository.rename(name, to)
            self.runs = {name: Run(trash=[d for d in run.trash if not run.owns(d)]), to: run}
            moving = [d for d in run.trash if run.owns(d)]
            run.trash = sorted(former.trash + moving, key=lambda deleted: deleted.time)

    @rule(name=RUNS, step=STEPS, loss=LOSSES)
    def label(self, name, step, loss):
        run = self.runs[name]
        with raising((step not in run.saved, NotFound)):
            self.repository.label(Ref(name, step), {"loss": loss}, {})
            run.saved[step] = replace(run.saved[step], loss=loss)

    @rule(name=RUNS, step=STEPS, tag=TAGS)
    def tag(self, name, step, tag):
        run = self.runs[name]
        with raising((step not in run.saved, NotFound)):
            self.repository.tag(Ref(name, step), tag)
            if run.tags.get(tag) != step:
                run.take_tag(tag)
            run.tags[tag], run.saved[step] = step, replace(run.saved[step], spared=True)

    @rule(name=RUNS, tag=TAGS)
    def untag(self, name, tag):
        with raising((tag not in self.runs[name].tags, NotFound)):
            self.repository.untag(name, tag)
            self.runs[name].take_tag(tag)

    @rule(name=RUNS, policy=POLICIES)
    def set_retention(self, name, policy):
        run = self.runs[name]
        unknown = policy.keep_best and all(item.loss is None for item in run.saved.values())
        with raising((unknown and run.expired(policy), InvalidInput)):
            removed = self.repository.set_retention(name, encode(policy))
            run.policy = policy
            assert [found.step for found in removed] == run.due()
            run.remove(run.due())
            for step in run.expired(policy):
                run.saved[step] = replace(run.saved[step], spared=True)

    @rule(name=RUNS)
    def lease(self, name):
        if (run := self.runs[name]).saved:
            content = self.repository.lease(lease := new_id(), Ref(name)).content
            self.leases.append((lease, content, run.saved[run.order()[-1]].tree))

    @rule()
    def release(self):
        if self.leases:
            lease, content, tree = self.leases.pop(0)
            assert read(self.repository, content) == tree
            self.repository.release(lease)

    @rule()
    def gc(self):
        self.repository.gc()
        for run in self.runs.values():
            run.trash = []
        trees = [item.tree for run in self.runs.values() for item in run.saved.values()]
        assert self.place.large_chunks() == hashes_of(*trees, *(tree for *_, tree in self.leases))
        assert self.repository.verify().ok

    @rule(recovering=st.booleans())
    def reopen(self, recovering):
        self.place.close()
        if recovering:
            recover(self.place.location)
        self.repository = self.place.open()

    @invariant()
    def agrees(self):
        assert contents(self.repository) == {
            f"{name}@{step}": (item.tree, tuple(sorted(t for t in run.tags if run.tags[t] == step)))
            for name, run in self.runs.items()
            for step, item in run.saved.items()
        }
        for name, run in self.runs.items():
            assert self.repository.retention(name) == run.policy
            trash = [[c.step for c in d.checkpoints] for d in self.repository.trash(name)]
            assert trash == [list(deleted.saved) for deleted in run.trash]
            assert [
                c.step for c in self.repository.find(Search(name, "loss", "min"))
            ] == run.ranked("min")
        for listed in self.repository.runs().items:
            run = self.runs[listed.name]
            distinct = {data for item in run.saved.values() for data in item.tree.values()}
            assert (listed.checkpoints, listed.latest_step) == (len(run.saved), run.order()[-1])
            assert listed.stored_bytes == sum(map(len, distinct))
            if run.policy.metric and (ranked := run.ranked(run.policy.mode)):
                assert self.repository.checkpoint(Ref(listed.name, "best")).step == ranked[0]


def explore(new_place, examples):
    run_state_machine_as_test(
        lambda: Machine(new_place()),
        settings=settings(
            max_examples=examples * (20 if LONG else 1),
            stateful_step_count=40,
            phases=[Phase.generate],
        ),
    )


@pytest.mark.parametrize("examples", [8, pytest.param(80, marks=pytest.mark.slow)])
def test_a_directory_behaves_like_the_model(tmp_path, examples):
    with tempfile.TemporaryDirectory(dir=MEMORY or tmp_path) as top:
        explore(lambda: Place(f"{top}/{new_id()}"), examples)


@pytest.mark.slow
def test_a_bucket_behaves_like_the_model(seaweed):
    explore(lambda: Place(seaweed.location()), 3)
