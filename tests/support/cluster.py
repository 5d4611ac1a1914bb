"""Real worker processes, each with its own $ONYX_HOME and folder, and a relay that loses connections."""

import contextlib
import os
import shutil
import socket
import subprocess
import threading

from support.project import wait_until


def lines(project):
    """What commands have added to the file `effects`."""
    path = project.path / "effects"
    return path.read_text().split() if path.exists() else []


def gate(name):
    """A command that waits for that file."""
    return f"until [ -e {name} ]; do sleep 0.05; done"


class Cluster:
    def __init__(self, project, home, folder):
        self.project, self._home, self._folder = project, home, folder
        self.workers = {}

    def worker(self, name, *flags):
        """Start one with a copy of the test's config.toml. Commands that may see $WORKER learn its name."""
        home, folder = self._folder / f"{name}-home", self._folder / name
        home.mkdir()
        folder.mkdir()
        shutil.copy(self._home / "config.toml", home)
        with (home / "log").open("w") as log:
            self.workers[name] = self.project.start(
                *("worker", "--allow-env", "WORKER", *flags),
                cwd=folder,
                env=os.environ | {"ONYX_HOME": str(home), "WORKER": name},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        return self.workers[name]

    def log(self, name):
        return (self._folder / f"{name}-home/log").read_text()

    def wait_for_log(self, name, text):
        wait_until(lambda: text in self.log(name) or self.workers[name].poll() is not None)
        assert text in self.log(name), self.log(name)

    def queue(self, source, *words):
        done = self.project.run(source, "--queue", "--allow-env", "WORKER", *words)
        assert (done.code, done.json["status"]) == (0, "queued"), done
        return done.json["run"]

    def outcome(self, run):
        """Once it has ended or is suspended."""
        wait_until(lambda: self.project.record(run).status not in ("queued", "running", "paused"))
        return self.project.record(run).outcome

    def result(self, run):
        outcome = self.outcome(run)
        assert outcome.status == "completed", outcome
        return outcome.result


class Relay:
    """Passes bytes on to a loopback port. `lose(n, delivered)` breaks the connection at the nth next send."""

    def __init__(self, port):
        self._target = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.left, self._delivered, self.meanwhile = 0, False, lambda: None
        threading.Thread(target=self._accept, daemon=True).start()

    def lose(self, send, delivered):
        """If it is `delivered`, only the server's answer is lost."""
        self.left, self._delivered = send, delivered

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._target))
                losing = threading.Event()
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for pump in (self._up, self._down):
                    threading.Thread(target=pump, args=(client, server, losing), daemon=True).start()

    def _up(self, client, server, losing):
        with contextlib.suppress(OSError):
            while data := client.recv(1 << 16):
                self.left -= 1
                if self.left == 0:
                    losing.set()
                    if not self._delivered:
                        break
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def _down(self, client, server, losing):
        with client, server, contextlib.suppress(OSError):
            while (data := server.recv(1 << 16)) and not losing.is_set():
                client.sendall(data)
            if losing.is_set():
                with contextlib.suppress(OSError):
                    server.shutdown(socket.SHUT_RDWR)
                self.meanwhile()
            client.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
