"""Where a secret's stand-in may go, and the value that takes its place."""

from harness.confinement.env_files import granted_secrets
from harness.confinement.hosts import Host
from harness.confinement.policy import Permissions
from harness.confinement.workspace import Workspace
from onyx_vm.model import secrets
from onyx_vm.model.protocol import Body, Fetch, Sh


def misplaced(body: Body, data: bytes, token: str) -> str | None:
    """Why a request is refused, if it holds a stand-in where no value is ever put. `data` is its JSON."""
    if token.encode() not in data or isinstance(body, Fetch):
        return None
    text = repr((body.command, body.input, body.cwd)) if isinstance(body, Sh) else data.decode()
    return refusal(text, token)


def refusal(text: str, token: str) -> str | None:
    for name in secrets.names_in(text, token):
        return (
            f'secret("{name}") cannot be used here: no agent, file or state may have it. '
            "Only the program's own code can use it, in fetch() or as a variable: "
            f'sh("… ${name}", env={{"{name}": secret("{name}")}}).'
        )
    return None


def value_of(workspace: Workspace, name: str, host: Host | None = None) -> str:
    check_allowed(workspace, name, host)
    return granted_secrets(workspace.permissions)[name]


def check_allowed(workspace: Workspace, name: str, host: Host | None = None) -> None:
    """Raises Refused unless the run may use this secret, and send it to `host`."""
    if not workspace.permissions.allows_secret(name, host):
        usual = host and host.short
        grant = f"{name}@{usual}" if usual else name
        message = (
            f"The secret {name} may not be sent to {usual}."
            if usual
            else f"The secret {name} is not allowed."
        )
        workspace.refuse(message, Permissions(secrets=(grant,)).flags()[0])
