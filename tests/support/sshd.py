"""A real sshd on a free loopback port, which `ssh lab` reaches."""

import contextlib
import getpass
import os
import subprocess

from support.needs import TOOLS, program
from support.ports import free_port


def _keygen(path):
    subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)


@contextlib.contextmanager
def lab_server(user, folder):
    """`user` is the client's home, with the key outside ~/.ssh. A session starts in `folder`."""
    _keygen(folder / "host_key")
    _keygen(user / "lab_key")
    port = free_port()
    settings = folder / "sshd_config"
    settings.write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host_key\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {user}/lab_key.pub\nPermitUserRC no\n"
        f'SetEnv HOME={folder} "PATH={os.defpath}:{TOOLS}"\n'
        f'KexAlgorithms curve25519-sha256\nForceCommand cd {folder} && eval "$SSH_ORIGINAL_COMMAND"\n'
    )
    (user / ".ssh").mkdir(mode=0o700, exist_ok=True)
    (user / ".ssh/known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}")
    (user / ".ssh/config").write_text(
        f"Host lab\n HostName 127.0.0.1\n Port {port}\n User {getpass.getuser()}\n"
        f" IdentityFile {user}/lab_key\n ControlMaster auto\n ControlPath {user}/.ssh/c\n"
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    command = [program("/usr/sbin/sshd"), "-De", "-f", settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as server:
        try:
            assert b"listening" in server.stderr.readline()
            yield server
        finally:
            server.terminate()
