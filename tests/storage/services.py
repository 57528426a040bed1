"""Real PostgreSQL and SeaweedFS servers on loopback, found on PATH.

Use the context managers, or import the session fixtures `postgres` and `seaweed` into a conftest.
"""

import json
import os
import pwd
import secrets
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.servers import free_port

MEMORY = (
    "/dev/shm"
    if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 1 << 30
    else None
)
"""Where many small files are quick to make and remove, if there is such a place."""


def _program(name):
    return shutil.which(name) or pytest.skip(f"`{name}` is not on PATH (conda-forge has it)")


class _Service:
    parent = None

    def __enter__(self):
        self.home = Path(tempfile.mkdtemp(prefix="treevault-service-", dir=self.parent))
        self.process = None
        try:
            self.set_up()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process:
            self.stop()
        shutil.rmtree(self.home, ignore_errors=True)

    def _launch(self, command, answers, **options):
        with open(self.home / "log", "ab") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self.home, **options
            )
        deadline = time.monotonic() + 180
        while not answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError((self.home / "log").read_text()[-4000:])
            time.sleep(0.1)


class Postgres(_Service):
    """`database()` gives the URL of a new, empty place for a catalog."""

    parent = MEMORY

    def __init__(self):
        self._postgres = Path(_program("postgres")).resolve()
        self.password = secrets.token_hex(8)
        self.port = free_port()
        self._as_user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def set_up(self):
        (self.home / "password").write_text(self.password)
        if self._as_user:
            for path in (self.home, self.home / "password"):
                os.chown(path, self._as_user["user"], self._as_user["group"])
        options = "-D data -U treevault -A password --pwfile password -E UTF8 --no-locale --no-sync"
        subprocess.run(
            [self._postgres.with_name("initdb"), *options.split()],
            cwd=self.home,
            check=True,
            capture_output=True,
            **self._as_user,
        )

    def start(self):
        import psycopg

        def answers():
            with suppress(psycopg.OperationalError), psycopg.connect(self.url("postgres")):
                return True

        # The tests kill its processes but never its machine, so its fsyncs would only take time.
        options = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync=off"
        self._launch([self._postgres, *options.split()], answers, **self._as_user)

    def stop(self):
        """As a crash would: with no shutdown checkpoint."""
        self.process.send_signal(3)
        self.process.wait()

    def url(self, database):
        return f"postgresql://treevault:{self.password}@127.0.0.1:{self.port}/{database}"

    def database(self, copy_of=None):
        """It is a schema on the search path, since a database takes hundreds of files."""
        import psycopg

        name, original = f"catalog_{uuid.uuid4().hex}", (copy_of or "").rpartition("%3D")[2]
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
            tables = "SELECT tablename FROM pg_tables WHERE schemaname = %s"
            for (table,) in connection.execute(tables, [original]).fetchall():
                connection.execute(
                    f"CREATE TABLE {name}.{table} (LIKE {original}.{table} INCLUDING ALL);"
                    f"INSERT INTO {name}.{table} SELECT * FROM {original}.{table}"
                )
        return self.url(f"postgres?options=-csearch_path%3D{name}")


class Seaweed(_Service):
    """`location()` gives a new prefix. A process that uses it needs `environment`."""

    def __init__(self):
        self._weed = _program("weed")
        names = [
            f"{part}.port{kind}"
            for part in ("s3", "master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        self._ports = {name: free_port() for name in names}
        self.port = self._ports["s3.port"]
        # With keys and an endpoint given, obstore looks nowhere else for credentials.
        self.environment = {
            "AWS_ACCESS_KEY_ID": "treevault",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
        }

    def set_up(self):
        keys = {"accessKey": "treevault", "secretKey": self.environment["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "treevault", "credentials": [keys], "actions": ["Admin"]}
        (self.home / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        import obstore
        from obstore.store import S3Store

        def answers():
            with suppress(httpx.HTTPError, obstore.exceptions.BaseError, OSError):
                filer = f"http://127.0.0.1:{self._ports['filer.port']}"
                httpx.post(f"{filer}/buckets/vaults/", trust_env=False)
                store = S3Store(
                    "vaults",
                    config={name.lower(): value for name, value in self.environment.items()},
                    client_options={"allow_http": True},
                    retry_config={"max_retries": 0},
                )
                return obstore.put(store, "ready", b"ready")

        options = f"""server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
            -master.peers=none -master.volumeSizeLimitMB=1024 -volume.max=32 -volume.minFreeSpace=0
            -filer -filer.localSocket={self.home}/filer.sock
            -s3 -s3.config=s3.json -s3.port.iceberg=0 -s3.localSocket={self.home}/s3.sock"""
        ports = [f"-{name}={port}" for name, port in self._ports.items()]
        self._launch([self._weed, *options.split(), *ports], answers, env={"HOME": str(self.home)})

    def stop(self):
        self.process.kill()
        self.process.wait()
        for name, port in self._ports.items():  # It has no option for where these go.
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)

    def location(self):
        return f"s3://vaults/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as running:
        yield running


@pytest.fixture(scope="session")
def seaweed():
    """Its `environment` is set for the rest of the session, and so for child processes."""
    with Seaweed() as running, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in running.environment.items():
            patch.setenv(name, value)
        yield running
