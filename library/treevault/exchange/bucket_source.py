"""A file or a folder in a bucket, as a local folder that holds one checkpoint's bytes at a time.

Other tools' readers need local files. Each object first becomes an empty, sparse file of its size
and time, which is enough to tell the steps apart and to see which of them a run lacks.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from treevault.exchange.foreign_errors import file_errors, require
from treevault.transfer.threads import settle, workers
from treevault_schemas.errors import InvalidInput, TreevaultError
from treevault_schemas.limits import MiB
from treevault_schemas.manifest.files import check_file_name

_PIECE = 8 * MiB
_TIMEOUT = 120
_TELLING = re.compile(r"trainer_state\.json|_CHECKPOINT_METADATA|_ROOT_METADATA")
"""The files whose content says whether a step is finished."""
_FLAX_STEP = re.compile(r"checkpoint_\d+")


class BucketSource:
    def __init__(self, url: str, scratch: Path) -> None:
        require("obstore", "treevault[s3]", f"reading {url}")
        from treevault_storage.backends.bucket import Bucket

        self.url = url.rstrip("/")
        parent, _, name = self.url.rpartition("/")
        self.path = scratch / check_file_name(name)
        self._bucket = Bucket(url, _TIMEOUT)
        listed = {key: stat for key, stat in self._bucket.listing("").items() if key}
        # Some tools mark a folder with an empty object of its name.
        folders = {str(folder) for key in listed for folder in Path(key).parents}
        self._files = {
            self.path / check_file_name(key): (key, stat)
            for key, stat in listed.items()
            if key not in folders
        }
        if not listed and not parent.endswith("/"):
            self._bucket = Bucket(parent, _TIMEOUT)
            self._files = {self.path: (name, stat)} if (stat := self._bucket.stat(name)) else {}
        if not self._files:
            raise InvalidInput(f"there is no file or folder at {url}")
        self._download({file: self._telling_bytes(file) for file in self._files})

    @contextmanager
    def fetched(self, source: Path) -> Iterator[None]:
        """Hold the bytes of one file or folder below `path` for the length of the block."""
        files = [file for file in self._files if file.is_relative_to(source)]
        self._download({file: self._files[file][1].size for file in files})
        # A job that is still running may have written a file again between two of its pieces.
        for key, listed in (self._files[file] for file in files):
            if listed.size > _PIECE and (now := self._bucket.stat(key)) and now[:2] != listed[:2]:
                raise InvalidInput(f"{self.url} changed while it was being read; import it again")
        yield
        self._download({file: self._telling_bytes(file) for file in files})

    def _telling_bytes(self, file: Path) -> int:
        size = self._files[file][1].size
        return (
            size
            if _TELLING.fullmatch(file.name)
            else min(size, bool(_FLAX_STEP.fullmatch(file.name)))
        )

    def _download(self, wanted: dict[Path, int]) -> None:
        """Make each file anew, with that many of its first bytes."""
        with file_errors("write", self.path):
            for file in wanted:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.unlink(missing_ok=True)  # A reader may still have the old file mapped.
                file.touch()
                os.truncate(file, self._files[file][1].size)
            futures = [
                workers().submit(self._copy, file, start, min(_PIECE, size - start))
                for file, size in wanted.items()
                for start in range(0, size, _PIECE)
            ]
            try:
                for future in futures:
                    future.result()
            finally:
                settle(futures)
            for file in wanted:
                os.utime(file, ns=(0, 1000 * self._files[file][1].modified))

    def _copy(self, file: Path, start: int, size: int) -> None:
        key, data = self._files[file][0], memoryview(bytearray(size))
        if self._bucket.read_into(key, start, data) != size:
            raise InvalidInput(f"{self.url} changed while it was being read; import it again")
        with file.open("r+b") as out:
            out.seek(start)
            out.write(data)


@contextmanager
def bucket_source(url: str) -> Iterator[BucketSource]:
    """Open the source, and make errors in the block name the URL and not the local copy."""
    with TemporaryDirectory(prefix="treevault-import-") as scratch:
        source = BucketSource(url, Path(scratch).resolve())
        try:
            yield source
        except TreevaultError as error:
            error.args = (str(error).replace(str(source.path), source.url),)
            raise
