"""A run's retention policy, and which end of a metric is the best."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypedDict

from treevault_schemas.errors import InvalidInput, did_you_mean
from treevault_schemas.runs.labels import Mode, check_metric_name, check_mode
from treevault_schemas.runs.refs import MAX_STEP
from treevault_schemas.tree.scalars import is_text

_MAX_THIN = 100
_BETTER: dict[Mode, re.Pattern[str]] = {
    "min": re.compile(
        r".*(loss|error|perplexity)(es|s|\d*)|err|ppl|nll|r?mse|mae|[wc]er|fid|bp[bc]"
    ),
    "max": re.compile(
        r".*(accuracy|rewards?|bleu)|(acc|top|map|ndcg|pass)\d*|f1|auc|auroc|auprc|rouge.*|recall"
        r"|precision|m?iou|dice|psnr|ssim|mrr|r2|correlation|pearson|spearmanr?|match|win|success"
        r"|returns?|mmlu|gsm8k|hellaswag|humaneval"
    ),
}
_NEUTRAL = re.compile(
    r"scale[rd]?|scaling|std|stddev|var|variance|weight|coeff?|factor|lambda|alpha|beta|count|num"
    r"|len|length|time|runtime|seconds?|threshold|grad|range|spread|neg|negative"
)
"""With one of these words, a name does not tell: it may only be about a loss, or negate one."""


@dataclass(frozen=True, slots=True)
class Retention:
    """A checkpoint stays if any rule keeps it. With no rule set, all stay."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    metric: str | None = None
    mode: Mode = "min"
    thin: Mapping[str, int] = field(default_factory=dict, hash=False)
    """For each path, how many of the newest checkpoints keep that subtree. Tagged ones all do."""

    def __post_init__(self) -> None:
        if not (isinstance(self.thin, Mapping) and len(self.thin) <= _MAX_THIN):
            raise InvalidInput(f"thin is a dict of up to {_MAX_THIN} paths, such as {{'opt': 2}}")
        for path, count in self.thin.items():
            if not (type(path) is str and path.strip() and len(path) <= 4096 and is_text(path)):
                raise InvalidInput(f"thin takes the path of a subtree, not {path!r:.80}")
            _check_count(f"the count of thin's {path!r:.80}", count)
        for name in ("keep_last", "keep_every", "keep_best"):
            if getattr(self, name) is not None:
                _check_count(name, getattr(self, name))
        if self.metric is not None:
            check_metric_name(self.metric)
        elif self.keep_best is not None:
            raise InvalidInput("keep_best needs a metric to rank by, such as metric='loss'")
        check_mode(self.mode)

    @property
    def has_rules(self) -> bool:
        """Whether the policy removes whole checkpoints."""
        return bool(self.keep_last or self.keep_every or self.keep_best)

    def changed(self, rules: "Rules") -> "Retention":
        """Return the policy with these rules in place of its own.

        >>> Retention(keep_last=3, keep_every=10).changed({"keep_last": None}).keep_every
        10
        """
        known = [rule.name for rule in fields(self)]
        for name in rules.keys() - known:
            raise InvalidInput(f"a policy has no {name!r:.80}{did_you_mean(name, known)}")
        given: dict[str, Any] = {**rules}
        metric = given.get("metric", self.metric)
        # The old mode belongs to the old metric: with a new one it could keep the very worst.
        if self.metric and metric != self.metric:
            given.setdefault("mode", None)
        is_unstated = given.get("mode") is None and ("mode" in given or metric != self.metric)
        removes = given.get("keep_best", self.keep_best)
        if removes and not self.keep_best and self.mode == "min":  # That may be just the default.
            is_unstated |= "mode" not in given and not best_mode(str(metric))
        # An unknown metric counts as rising wherever taking the lowest could cost the best.
        doubt = "max" if removes or (metric != self.metric and self.mode == "max") else None
        if is_unstated and isinstance(metric, str) and (best_mode(metric) or doubt) == "max":
            raise InvalidInput(
                f"a higher {metric!r:.220} may well be better, but the default is to keep the "
                "lowest; pass mode='max', or mode='min' if you mean that",
                option="mode",
            )
        if given.get("mode", "") is None:
            given["mode"] = "min"
        if given.get("thin", "") is None:
            given["thin"] = {}
        return replace(self, **given)


class Rules(TypedDict, total=False):
    """A change to a run's retention. A rule that is not given stays, and None drops one."""

    keep_last: int | None
    keep_every: int | None
    keep_best: int | None
    metric: str | None
    mode: Mode | None
    thin: Mapping[str, int] | None


def check_rules(rules: Rules) -> Rules:
    """Check each rule by itself. Whether they fit together depends on the run's policy."""
    metric = "any" if rules.get("metric") is None else rules["metric"]
    Retention().changed({**rules, "metric": metric, "mode": rules.get("mode") or "min"})
    return rules


def best_mode(metric: str, policies: Iterable[Retention] = ()) -> Mode | None:
    """Say whether a metric's lowest or highest value is the best, or None if that is not known.

    Policies that rank by the metric decide. Without any, the metric's name does.

    >>> best_mode("val_loss"), best_mode("eval/acc"), best_mode("valLoss")
    ('min', 'max', 'min')
    >>> [best_mode(name) for name in ("lr", "loss_scale", "reward_std", "reward_loss", "neg_loss")]
    [None, None, None, None, None]
    >>> best_mode("score", [Retention(metric="score", mode="max")])
    'max'
    """
    modes = {policy.mode for policy in policies if policy.metric == metric}
    # Both ways, since "valLoss" has two words and "mIoU" has one.
    spellings = f"{metric} {re.sub('(?<=[a-z])(?=[A-Z])', ' ', metric)}"
    words = re.findall("[a-z0-9]+", spellings.lower())
    if not modes and not any(map(_NEUTRAL.fullmatch, words)):
        modes = {mode for mode, names in _BETTER.items() if any(map(names.fullmatch, words))}
    return modes.pop() if len(modes) == 1 else None


def _check_count(name: str, count: object) -> None:
    if type(count) is not int or not 1 <= count <= MAX_STEP:
        raise InvalidInput(f"{name} is a whole number from 1 up")
