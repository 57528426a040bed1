"""The repository against a dict, under any order of calls."""

import math
import tempfile
from contextlib import nullcontext
from typing import NamedTuple

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from treevault_storage.recover import recover

from tests.storage.places import LONG, Place, contents, hashes_of, large, new_id, read, save
from tests.storage.services import MEMORY
from treevault_schemas.checkpoints import Retention
from treevault_schemas.errors import Conflict, InvalidInput, NotFound
from treevault_schemas.refs import Ref

RUNS, STEPS, TAGS = st.sampled_from("aab"), st.integers(0, 5), st.sampled_from("xy")
TREES = st.builds(
    lambda a, b: {"a": large(a), "b": b"%d" % b}, st.integers(0, 2), st.integers(0, 1)
)
LOSSES = st.sampled_from([{}, {"loss": math.nan}, {"loss": 1.0}, {"loss": 2.0}, {"loss": math.inf}])
NO_LOSS = float("nan")
"""Ranks as NaN does, and is told from it by identity."""
COUNTS = st.none() | st.integers(1, 3)
POLICIES = st.builds(
    Retention, COUNTS, COUNTS, COUNTS, st.just("loss"), st.sampled_from(["min", "max"])
)


class Saved(NamedTuple):
    tree: dict
    loss: float


class Machine(RuleBasedStateMachine):
    def __init__(self, place):
        super().__init__()
        self.place, self.repository = place, place.open()
        self.saved = {"a": {}, "b": {}}  # By step, in commit order.
        self.tags = {"a": {}, "b": {}}
        self.policies = {"a": Retention(), "b": Retention()}
        self.leases = []

    def teardown(self):
        self.place.close()

    def ranked(self, run):
        losses = {s: item.loss for s, item in self.saved[run].items() if not math.isnan(item.loss)}
        return sorted(losses, key=losses.get, reverse=self.policies[run].mode == "max")

    def retain(self, run):
        policy, order = self.policies[run], list(self.saved[run])
        if not order or not (policy.keep_last or policy.keep_every or policy.keep_best):
            return []
        kept = {max(order), *order[-(policy.keep_last or 1) :], *self.tags[run].values()}
        kept |= {*self.ranked(run)[: policy.keep_best or 0]}
        kept |= {step for step in order if policy.keep_every and step % policy.keep_every == 0}
        self.saved[run] = {step: self.saved[run][step] for step in order if step in kept}
        return sorted(set(order) - kept)

    @rule(run=RUNS, tree=TREES, metrics=LOSSES, inline=st.booleans())
    def save_next(self, run, tree, metrics, inline):
        step = max(self.saved[run], default=-1) + 1
        assert save(self.repository, run, tree, metrics=metrics, inline=inline).step == step
        self.saved[run][step] = Saved(tree, metrics.get("loss", NO_LOSS))
        self.retain(run)

    @rule(
        run=RUNS,
        step=STEPS,
        tree=TREES,
        metrics=LOSSES,
        tags=st.lists(TAGS, max_size=1),
        overwrite=st.booleans(),
        force=st.booleans(),
    )
    def save_at(self, run, step, tree, metrics, tags, overwrite, force):
        old, tagged = self.saved[run].get(step), step in self.tags[run].values()
        refused = old and old.tree != tree and not (overwrite and (force or not tagged))
        with pytest.raises(Conflict) if refused else nullcontext():
            options = {"metrics": metrics, "overwrite": overwrite, "force": force}
            save(self.repository, run, tree, step, tags=tuple(tags), **options)
            if overwrite or not old:
                self.saved[run].pop(step, None)
                self.saved[run][step] = Saved(tree, metrics.get("loss", NO_LOSS))
            self.tags[run].update(dict.fromkeys(tags, step))
            self.retain(run)

    @rule(run=RUNS, step=STEPS, force=st.booleans())
    def delete(self, run, step, force):
        protected = step in self.tags[run].values() and not force
        error = NotFound if step not in self.saved[run] else Conflict if protected else None
        with pytest.raises(error) if error else nullcontext():
            self.repository.delete(Ref(run, step), force)
            del self.saved[run][step]
            self.tags[run] = {tag: at for tag, at in self.tags[run].items() if at != step}

    @rule(run=RUNS, step=STEPS, tag=TAGS)
    def tag(self, run, step, tag):
        with nullcontext() if step in self.saved[run] else pytest.raises(NotFound):
            self.repository.tag(Ref(run, step), tag)
            self.tags[run][tag] = step

    @rule(run=RUNS, tag=TAGS)
    def untag(self, run, tag):
        with nullcontext() if tag in self.tags[run] else pytest.raises(NotFound):
            self.repository.untag(run, tag)
            del self.tags[run][tag]

    @rule(run=RUNS, policy=POLICIES)
    def set_retention(self, run, policy):
        before = self.policies[run], self.saved[run]
        unranked = policy.keep_best and all(s.loss is NO_LOSS for s in self.saved[run].values())
        self.policies[run] = policy
        if (gone := self.retain(run)) and unranked:
            self.policies[run], self.saved[run] = before
            with pytest.raises(InvalidInput, match="has the metric"):
                self.repository.set_retention(run, policy)
        else:
            assert [c.step for c in self.repository.set_retention(run, policy)] == gone

    @rule(run=RUNS)
    def lease(self, run):
        if self.saved[run]:
            content = self.repository.lease(lease := new_id(), Ref(run)).content
            self.leases.append((lease, content, [*self.saved[run].values()][-1].tree))

    @rule()
    def release(self):
        if self.leases:
            lease, content, tree = self.leases.pop(0)
            assert read(self.repository, content) == tree
            self.repository.release(lease)

    @rule()
    def gc(self):
        self.repository.gc()
        trees = [item.tree for run in self.saved.values() for item in run.values()]
        assert self.place.blobs() == hashes_of(*trees, *(tree for *_, tree in self.leases))
        assert len(self.place.manifests()) == len(trees)
        assert self.repository.verify().ok

    @rule(lose_catalog=st.booleans())
    def reopen(self, lose_catalog):
        self.place.close()
        if lose_catalog:
            self.place.lose_catalog()
            recover(self.place.location, self.place.catalog)
            self.leases = []
        self.repository = self.place.open()

    @invariant()
    def agrees(self):
        assert contents(self.repository) == {
            f"{run}@{step}": (
                tree,
                tuple(sorted(t for t, s in self.tags[run].items() if s == step)),
            )
            for run, saved in self.saved.items()
            for step, (tree, _) in saved.items()
        }
        for run in self.repository.runs().items:
            saved = self.saved[run.name]
            distinct = {data for tree, _ in saved.values() for data in tree.values()}
            assert (run.checkpoints, run.latest_step) == (len(saved), [*saved][-1])
            assert run.stored_bytes == sum(map(len, distinct))
            if self.policies[run.name].metric and (ranked := self.ranked(run.name)):
                assert self.repository.checkpoint(Ref(run.name, "best")).step == ranked[0]


def explore(new_place, examples):
    run_state_machine_as_test(
        lambda: Machine(new_place()),
        settings=settings(max_examples=examples * (20 if LONG else 1), stateful_step_count=30),
    )


def test_a_directory_behaves_like_the_model(tmp_path):
    with tempfile.TemporaryDirectory(dir=MEMORY or tmp_path) as top:
        explore(lambda: Place(f"{top}/{new_id()}"), 25)


def test_s3_and_postgresql_behave_like_the_model(seaweed, postgres):
    explore(lambda: Place(seaweed.location(), postgres), 4)
