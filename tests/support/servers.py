"""Real PostgreSQL and Temporal servers on loopback, which tests can kill and start again."""

import asyncio
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import temporalio.client
from temporalio.service import RPCError

from tests.support.ports import free_port
from tests.support.services import WAIT_SECONDS, eventually


def program(name):
    assert "TEST_SERVERS" in os.environ, "Run this test through scripts/with-servers."
    return Path(os.environ["TEST_SERVERS"], name)


class Server:
    user = None

    def __init__(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="workcell-server-"))
        if self.user:
            shutil.chown(self.folder, self.user)

    def spawn(self, *argv):
        if self.user:  # Popen's own `user` needs a full fork, in which gRPC's handlers can crash
            argv = ("setpriv", "--reuid", self.user, "--regid", "65534", "--clear-groups", *argv)
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(argv, cwd=self.folder, stdout=log, stderr=log)

    async def start(self):
        self.process = self.spawn(*self.command())

        async def is_ready():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            return await self.answers()

        await eventually(is_ready)
        return self

    async def crash(self):
        self.process.send_signal(self.crash_signal)
        await asyncio.to_thread(self.process.wait, WAIT_SECONDS)

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, *_):
        await self.crash()
        shutil.rmtree(self.folder)


class PostgresServer(Server):
    user = "nobody" if os.geteuid() == 0 else None
    crash_signal = signal.SIGQUIT  # with no checkpoint, so the next start replays the log

    async def __aenter__(self):
        # Danish, in which even hexadecimal ids don't sort as their bytes do.
        locale = ["--encoding=UTF8", "--locale=C.UTF-8", "--locale-provider=icu", "--icu-locale=da"]
        making = self.spawn(program("initdb"), "data", "--username=workcell", "--no-sync", *locale)
        assert await asyncio.to_thread(making.wait) == 0, (self.folder / "log").read_text()
        return await self.start()

    def command(self):
        # Without fsync: the tests crash the server, and never the machine.
        where = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [program("postgres"), "-D", "data", "-F", *where]

    async def answers(self):
        try:
            return sql(self.url("postgres"), "SELECT 1")
        except psycopg.OperationalError:
            return False

    def url(self, name):
        return f"postgresql://workcell:password-for-tests@{self.address}/{name}"

    def new_database(self, options=""):
        name = f"test_{uuid.uuid4().hex}"
        sql(self.url("postgres"), f"CREATE DATABASE {name} {options}")
        return self.url(name)


class TemporalServer(Server):
    crash_signal = signal.SIGKILL

    def command(self):
        where = ["--ip", "127.0.0.1", "--port", str(self.port), "--db-filename", "temporal.db"]
        where += ["--http-port", str(free_port()), "--metrics-port", str(free_port())]
        return [program("temporal"), "server", "start-dev", "--headless", *where]

    async def answers(self):
        try:
            self.client = await temporalio.client.Client.connect(self.address)
            return await self.client.count_workflows() is not None
        except (RuntimeError, RPCError):
            return False

    def forget_everything(self):
        for path in self.folder.glob("temporal.db*"):
            path.unlink()


def sql(url, statement, *values):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else None
