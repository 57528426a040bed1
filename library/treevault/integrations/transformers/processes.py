"""Running one step of the callback on the processes of a Trainer's job, which fail together."""

from collections.abc import Callable
from typing import TypeVar

from accelerate import PartialState  # type: ignore[import-untyped]
from accelerate.utils import gather_object  # type: ignore[import-untyped]
from transformers import TrainingArguments

from treevault.ranks.messages import error_from, error_json

T = TypeVar("T")


def on_each(work: Callable[[], T]) -> list[T]:
    """Run `work` on every process, and give all of them the results by rank.

    An error on one process is raised on all, so that none waits for a process that has left.
    """
    if PartialState().num_processes == 1:
        return [work()]
    try:
        result = work()
    except Exception as error:
        gather_object([(None, error_json(error, f"on process {PartialState().process_index}, "))])
        raise
    outcomes = gather_object([(result, None)])
    for _, failure in outcomes:
        if failure:
            raise error_from(failure)
    return [result for result, _ in outcomes]


def on_each_disk(args: TrainingArguments, work: Callable[[], T]) -> list[T | None]:
    """Run `work` on the processes that write folders: the first, or with `save_on_each_node` the
    first of each node. The other processes wait, and their results are None."""
    return on_each(lambda: work() if args.should_save else None)


def on_first(work: Callable[[], T]) -> T:
    """Run `work` on the first process, and give all processes its result."""
    is_first = PartialState().is_main_process
    return on_each(work if is_first else lambda: None)[0]  # type: ignore[return-value]
