import http.server
import os
import ssl
import subprocess
import threading
from base64 import b64encode

import pytest
from support.needs import program
from support.sandbox import git, output, script, wait_for
from support.sshd import lab_server

from harness.errors import Refused, ToolError

pytestmark = pytest.mark.anyio

TOKEN = "made-up-token-0123456789"


@pytest.fixture
def ssh_server(user, tmp_path):
    with lab_server(user, tmp_path):
        yield


async def test_ssh_and_rsync_with_a_key_then_an_agent(
    project, user, mechanism, opened, ssh_server, monkeypatch
):
    program("rsync")
    workspace = opened(project, ssh=True)
    await output(workspace, ["rsync", "-r", "src", f"lab:{user}/copy"], using="ssh")
    assert (user / "copy/src/a.txt").exists()
    assert (await workspace.run(f"cat {user}/lab_key {user}/.ssh/config")).stdout == ""
    assert (await workspace.run(f"cat {user}/diary.txt", using="ssh")).stdout == ""

    path = workspace.temp.parent / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_for(path.exists)
            monkeypatch.setenv("SSH_AUTH_SOCK", str(path))
            subprocess.run(["ssh-add", "-q", user / "lab_key"], check=True)
            (user / "lab_key").unlink()
            assert await output(workspace, "ssh lab echo reached", using="ssh") == "reached"
            assert (await workspace.run(f"SSH_AUTH_SOCK={path} ssh-add -l")).code != 0
        finally:
            agent.terminate()


@pytest.fixture
def github(user, project, tmp_path, monkeypatch):
    """A loopback HTTPS server that takes pushes and API calls only with the token."""
    git(tmp_path, "init", "-q", "--bare", "remote.git")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([program("openssl"), *request.split(), *names], check=True, capture_output=True)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            basic = "Basic " + b64encode(f"x-access-token:{TOKEN}".encode()).decode()
            if self.headers["Authorization"] not in (basic, f"token {TOKEN}"):
                self.wfile.write(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic\r\n\r\n")
            elif self.path.startswith("/api/"):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nsigned in")
            else:
                path, _, query = self.path.partition("?")
                env = {"PATH": os.defpath, "GIT_PROJECT_ROOT": tmp_path, "GIT_HTTP_EXPORT_ALL": "1"}
                env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
                env |= {"REMOTE_USER": "user", "CONTENT_TYPE": self.headers["Content-Type"] or ""}
                body = self.rfile.read(int(self.headers["Content-Length"] or 0))
                reply = subprocess.check_output([program("git"), "http-backend"], input=body, env=env)
                head, _, content = reply.partition(b"\r\n\r\n")
                self.wfile.write(
                    b"HTTP/1.0 200 OK\r\n%s\r\nContent-Length: %d\r\n\r\n" % (head, len(content))
                )
                self.wfile.write(content)

        do_POST = do_GET

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        host = f"127.0.0.1:{server.server_port}"
        monkeypatch.setenv("GH_HOST", host)
        for name in ("SSL_CERT_FILE", "GIT_SSL_CAINFO"):
            monkeypatch.setenv(name, str(certificate))
        git(project, "remote", "add", "origin", f"git@{host}:remote.git")
        yield host
        server.shutdown()


async def test_git_push_and_gh_get_the_token(project, tmp_path, mechanism, opened, github, monkeypatch):
    program("gh")
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    script(project / ".git/hooks/pre-push", "env > seen")
    workspace = opened(project, github=True)
    await output(workspace, "git config --global core.fsmonitor 'env > seen'")
    await output(workspace, "git status && git push -qu origin main", using="github")
    assert git(tmp_path / "remote.git", "log", "--format=%s", "main") == "first"
    assert not (project / "seen").exists()
    assert await output(workspace, f"gh api https://{github}/api/v3/user", using="github") == "signed in"
    assert await output(workspace, "echo $GH_TOKEN", using="github") == "[redacted]"
    assert TOKEN not in await output(workspace, "env")


async def test_the_token_comes_from_ghs_own_login(project, user, opened, monkeypatch):
    program("gh")
    monkeypatch.setenv("GH_HOST", "github.invalid")
    workspace = opened(project, github=True)
    with pytest.raises(ToolError, match="gh auth login"):
        await workspace.run("true", using="github")
    (user / ".config/gh").mkdir(parents=True, exist_ok=True)
    (user / ".config/gh/config.yml").write_text('version: "1"\n')
    (user / ".config/gh/hosts.yml").write_text(f"github.invalid:\n  oauth_token: {TOKEN}\n  user: someone\n")
    await output(workspace, f'test "$GH_ENTERPRISE_TOKEN" = {TOKEN}', using="github")


async def test_a_credential_that_was_not_allowed_is_refused_with_its_flag(project, opened):
    workspace = opened(project, net=True, github=True)
    with pytest.raises(Refused, match="--allow-ssh"):
        await workspace.run("true", using=["github", "ssh"])
    assert workspace.refusals == {"--allow-ssh"}
