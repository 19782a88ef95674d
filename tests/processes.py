"""mpsearch as a process of its own, and a PostgreSQL server on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import optuna

ROOT = Path(__file__).resolve().parents[1]


@contextmanager
def started(*arguments, module="mpsearch", **options):
    """The process is killed on the way out, if it still runs."""
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", module, *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment, **options)
        process.read = lambda: os.pread(output.fileno(), 1 << 20, 0).decode()
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "timed out"
        time.sleep(0.02)
    return value


def builds(log):
    """The stand-in's builds so far."""
    return (
        [json.loads(line) for line in log.read_text().splitlines(keepends=True) if "\n" in line] if log.exists() else []
    )


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def postgres_programs():
    """The folder of the server's programs, or None."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    return Path(found[-1]).resolve().parent if found[-1] else None


class Postgres:
    PASSWORD = "s3cret-Pw"

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"postgresql://tester:{self.PASSWORD}@127.0.0.1:{self.port}/postgres"
        # The server refuses to run as root.
        self.user = "postgres" if os.geteuid() == 0 else None
        (folder / "password").write_text(self.PASSWORD)
        if self.user:
            shutil.chown(folder, self.user)
        self._run("initdb", "-U", "tester", "-A", "scram-sha-256", f"--pwfile={folder / 'password'}", "--no-sync")

    def _run(self, program, *arguments):
        command = [postgres_programs() / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, check=True, user=self.user, cwd=self.folder, stdout=subprocess.DEVNULL)

    def start(self):
        settings = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "start", "-w", "-o", settings, "-l", self.folder / "log")

    def stop(self):
        self._run("pg_ctl", "stop", "-w", "-m", "fast")

    def study(self):
        """The one study in the database."""
        return optuna.load_study(study_name=None, storage=self.url.replace("postgresql", "postgresql+psycopg"))


@contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
