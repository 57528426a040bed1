"""A process that runs one revision of treevault, so that two can take turns in one run."""

import io
import multiprocessing
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.servers import Server

REPOSITORY = Path(__file__).parents[1]
_ROOTS = "app", "library", "storage", "schemas"


class Revision:
    """The git revision `name`, unpacked under `folder`, or the working tree if `name` is None."""

    def __init__(self, name: str | None, folder: Path) -> None:
        self._source = REPOSITORY
        if name is not None:
            self._source = folder.absolute()
            archive = subprocess.check_output(["git", "archive", name, *_ROOTS], cwd=REPOSITORY)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(self._source, filter="data")
        self._paths = [str(self._source / root) for root in _ROOTS]
        spawn = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(1, spawn, _import_from, [self._paths])

    def call(self, function: Callable, *arguments):
        return self._process.submit(function, *arguments).result()

    def server(self, data: Path) -> Server:
        return Server(data, environment={"PYTHONPATH": os.pathsep.join(self._paths)})

    def close(self) -> None:
        self._process.shutdown()


def _import_from(paths: list[str]) -> None:
    sys.path[:0] = paths
    import treevault

    assert treevault.__file__.startswith(tuple(paths)), "another revision was imported first"
