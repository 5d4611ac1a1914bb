"""Runs one confined command: prepare, guard git, start, wait, clean up."""

import asyncio
import contextlib
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING

from harness.config import onyx_home
from harness.confinement import paths
from harness.confinement.backends.launch import Launch
from harness.confinement.backends.mechanism import UNCONFINED, in_force
from harness.confinement.backends.weaknesses import check_own_code
from harness.confinement.git.guard import Guard, restore_after_crash
from harness.confinement.git.repository import project_folder
from harness.confinement.git.tracked_hooks import hiding
from harness.confinement.paths import digest
from harness.confinement.policy import Credential, Permissions
from harness.confinement.process import environment
from harness.confinement.process.borrowed import adapt_to_worktree
from harness.confinement.process.credentials import lend
from harness.confinement.process.diagnosis import diagnose
from harness.confinement.process.supervisor_client import Process, helper_argv, piped_to
from harness.confinement.process.user_caches import user_caches
from harness.confinement.rules import Access
from harness.confinement.scratch import caches
from harness.confinement.workspace_policy import WorkspacePolicy
from harness.countdown import Countdown
from harness.errors import ToolError
from harness.redaction import mask
from harness.sandbox.supervisor import CANNOT_START, NOT_FOUND, Plan

if TYPE_CHECKING:  # To save start-up time, it loads with the first command that has allowed hosts.
    from harness.confinement.process.proxy import Proxy

MAX_OUTPUT_BYTES = 16_000_000
MAX_ARGUMENT_BYTES = 130_000
HIDING_SECONDS = 60

CREATING_HOME = threading.Lock()


@dataclass(frozen=True)
class Command:
    line: str | Sequence[str]
    timeout: float | None = None
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    input: str | None = None
    using: tuple[Credential, ...] = ()
    network: tuple[str, ...] = ()
    """See `Launch.network`."""
    throwaway: bool = False
    """In a read-only workspace it may write all the same, and what it writes is thrown away."""
    has_secret: bool = False
    """In `env`. As with `using`, it then shares no home folder and no cache with other commands."""


@dataclass(frozen=True)
class Completed:
    code: int
    """The exit status; 128 plus its number if a signal ended the command."""
    stdout: str
    stderr: str
    timed_out: bool = False
    notes: tuple[str, ...] = ()
    """What the sandbox refused or undid, in sentences."""


@dataclass
class Outcome:
    code: int = 0
    timed_out: bool = False
    notes: list[str] = field(default_factory=list)


class Execution:
    def __init__(self, workspace: WorkspacePolicy, command: Command) -> None:
        self.workspace = workspace
        self.command = command
        self._stop: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._outcome = Outcome()
        self._guard: Guard | None = None
        self._proxy: Proxy | None = None
        self._cleanup = contextlib.ExitStack()

    def stop(self) -> None:
        if not self._stop.done():
            self._stop.set_result(None)

    async def run(self, streams: Sequence[int]) -> Outcome:
        """Even when cancelled, this ends only after the processes have, and the git guard has run."""
        work = asyncio.ensure_future(self._run(streams))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            self.stop()
            while not work.done():
                with contextlib.suppress(asyncio.CancelledError, Exception):
                    await asyncio.shield(work)
            raise
        except OSError as error:
            raise ToolError(f"The command could not be run: {error}.") from None

    async def _run(self, streams: Sequence[int]) -> Outcome:
        with contextlib.closing(Process()) as process:
            try:
                plan = await asyncio.to_thread(self._prepare)
                held = [self._guard.lease] if self._guard else []
                if (proxy := self._proxy) and proxy.channel:
                    held.insert(0, proxy.channel.fileno())
                if not self._stop.done():
                    async with proxy.serving() if proxy else contextlib.nullcontext():
                        with self._deadline():
                            self._outcome.code = await process.run(plan, [*streams, *held], self._stop)
                    self._outcome.notes += proxy.notes if proxy else ()
            finally:
                self.stop()
                await asyncio.to_thread(self._cleanup.close)
            process.done()
        if self._guard:
            await self._after_guard(self._guard)
        return self._outcome

    async def _after_guard(self, guard: Guard) -> None:
        for path, found in guard.restored.items():
            if hide := hiding(path, found):
                with contextlib.suppress(ToolError):  # Its checkout may be gone by now.
                    command = Command(hide.line, HIDING_SECONDS, hide.cwd, input=hide.input)
                    if (await run_to_end(self.workspace, command)).code == 0:
                        self._tell([hide.note])

    def _tell(self, notes: list[str]) -> None:
        """The user hears of it too: what the guard undid may have been their own change."""
        self._outcome.notes += notes
        self.workspace.undone.extend(notes)

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        def expire() -> None:
            self._outcome.timed_out = True
            self.stop()

        seconds = self.command.timeout
        timer = None if seconds is None else Countdown(seconds, expire)
        try:
            yield
        finally:
            if timer:
                timer.cancel()

    def _prepare(self) -> Plan:
        workspace, command, grants = self.workspace, self.command, self.workspace.grants
        unconfined = workspace.permissions.unconfined
        mechanism = UNCONFINED if unconfined else in_force(grants.untrusted)
        _check_loans(workspace, command.using)
        check_own_code(workspace)
        if unconfined and workspace.narrows_net and workspace.hosts:
            workspace.refuse(
                "Under --unconfined nothing can hold a command to the hosts in net=, so it is not run."
            )
        # Before, since the command may delete a `.env` file that it prints. After, since it may write one.
        notice_secrets = partial(
            workspace.env_files.refresh, str(workspace.folder(command.cwd or ".")), str(command.line)
        )
        notice_secrets()
        self._cleanup.callback(notice_secrets)
        net = workspace.net or (bool(command.using) and not workspace.narrows_net)
        launch = Launch(
            argv=_argv(command),
            env=environment.inherited(workspace.permissions.env, net or bool(workspace.hosts)),
            cwd=str(workspace.folder(command.cwd or ".")),
            tmp=workspace.scratch.tmp,
            rules=workspace.rules(),
            named=[*grants.tools, *grants.named],
            net=net,
            sockets=[],
            network=command.network,
            listeners=f"{workspace.scratch.path}/listeners",
        )
        if unconfined:
            launch.env |= {"HOME": os.path.expanduser("~"), "TMPDIR": launch.tmp}
        else:
            self._add_home_and_cache(launch)
        if command.using:
            self._add_credentials(launch)
        if workspace.hosts and not (net or unconfined):
            self._add_proxy(launch, private_network=mechanism.name == "bubblewrap")
        if command.throwaway and not workspace.writable:
            launch.layers = (grants.repository.top if grants.repository else grants.root, *grants.worktrees)
            launch.env |= environment.caches_in(launch.tmp)
        adapt_to_worktree(launch, grants.repository)
        launch.env |= {"PWD": launch.cwd, **command.env}
        if unconfined:
            return mechanism.plan(launch)

        os.makedirs(onyx_home(), mode=0o700, exist_ok=True)  # What does not exist cannot be hidden.
        for path in workspace.writable:
            if not os.path.splitext(path)[1] and not os.path.lexists(path) and os.path.realpath(path) == path:
                os.makedirs(path, exist_ok=True)
        plan = mechanism.plan(launch)
        if workspace.writable:
            self._guard = guard = Guard(f"{onyx_home()}/guard/{digest(project_folder(grants.root))}")
            loose = [caches(), workspace.scratch.run.path]
            others = dict.fromkeys([*grants.git, *grants.extra], 0) | dict.fromkeys(grants.worktrees, 2)
            self._tell(guard.enter(grants.root, others, loose, grants.start_up_modules))
            self._cleanup.callback(lambda: self._tell(guard.leave()))
            plan["on_host_death"] = helper_argv(Guard.__module__, restore_after_crash.__name__, guard.folder)
        return plan

    def _add_home_and_cache(self, launch: Launch) -> None:
        """Settings in a home folder can run code, so only commands with the same rights share one."""
        workspace, grants = self.workspace, self.workspace.grants
        project = f"{caches()}/{digest(project_folder(grants.root))}"
        online = launch.net or bool(workspace.hosts)
        if self.command.using or self.command.has_secret:
            own = self._new_folder()
            home, cache = f"{own}/home", f"{own}/cache"
        else:
            rights = repr((workspace.writable, grants.readable, online))
            home = f"{workspace.scratch.path}/home-{digest(rights)}"
            cache = f"{project}/{'write' if workspace.writable else 'read'}"
        try:
            os.makedirs(cache, mode=0o700, exist_ok=True)
        except OSError:  # A service account may have no home folder to keep one in.
            cache = f"{home}-cache"
            os.makedirs(cache, exist_ok=True)
        with CREATING_HOME:
            downloads = user_caches(grants)
            shared, variables = downloads.fill(cache, " ".join(launch.argv), {launch.cwd, grants.root})
            if not os.path.lexists(home):
                shown = [*grants.named, *grants.readable]
                if Credential.SSH in self.command.using:
                    shown.append(f"{paths.home()}/.ssh")
                environment.create_home(home, grants.repository, online, shown)
                downloads.fill_home(home)
        launch.rules[f"{project}/write"] = Access.READ  # It may hold the project's interpreter.
        launch.rules.update(dict.fromkeys((home, cache), Access.WRITE))
        launch.env = environment.private_folders(launch.tmp, cache) | launch.env | {"HOME": home}
        adapted = downloads.variables(home, cache, launch.rules) | environment.shims(home, launch.env)
        adapted |= variables
        launch.env |= {
            name: value for name, value in adapted.items() if name not in workspace.permissions.env
        }
        launch.rules |= {
            path: access
            for path, access in shared.items()
            if not (launch.rules.access(path) or paths.within(path, workspace.hidden))
        }

    def _add_proxy(self, launch: Launch, *, private_network: bool) -> None:
        from harness.confinement.process.proxy import Proxy

        self._proxy = proxy = Proxy(self.workspace, private_network=private_network)
        self._cleanup.callback(proxy.close)
        launch.proxy = proxy.port
        launch.env |= proxy.variables()

    def _add_credentials(self, launch: Launch) -> None:
        folder = self._new_folder()
        loan = lend(self.command.using, folder, self.workspace.grants.untrusted)
        launch.rules[folder] = Access.READ
        launch.env |= loan.env
        launch.named += loan.readable
        launch.rules.allow(map(os.path.realpath, loan.readable), Access.READ)
        launch.sockets = loan.sockets

    def _new_folder(self) -> str:
        folder = tempfile.mkdtemp(prefix="loan-", dir=self.workspace.scratch.path)
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder


async def run_to_end(workspace: WorkspacePolicy, command: Command) -> Completed:
    execution = Execution(workspace, command)
    out, err = bytearray(), bytearray()

    def keep(stream: bytearray, data: bytes) -> None:
        if len(stream) <= MAX_OUTPUT_BYTES:
            stream += data
        if len(stream) > MAX_OUTPUT_BYTES:
            execution.stop()

    with (
        standard_input(command.input) as stdin,
        piped_to(lambda data: keep(out, data)) as stdout_pipe,
        piped_to(lambda data: keep(err, data)) as stderr_pipe,
    ):
        outcome = await execution.run([stdin, stdout_pipe, stderr_pipe])
    if max(len(out), len(err)) > MAX_OUTPUT_BYTES:
        raise ToolError(
            f"The command was stopped: it printed more than the limit of {MAX_OUTPUT_BYTES:,} bytes. "
            "Send its output to a file, and read the part that you need."
        )
    stdout, stderr = out.decode(errors="replace"), err.decode(errors="replace")
    if command.using:
        stdout, stderr = mask(stdout), mask(stderr)
    if outcome.code == 1 and (failed := re.fullmatch(r"bwrap: execvp (.*): (.*)\n", stderr)):
        missing = failed[2].startswith("No such file")
        outcome.code = NOT_FOUND if missing else CANNOT_START
        stderr = f"cannot start {failed[1]}: {'command not found' if missing else failed[2]}\n"
    if outcome.code:
        outcome.notes += diagnose(
            workspace, stderr, cwd=command.cwd, online=bool(command.using) and not workspace.narrows_net
        )
    return Completed(outcome.code, stdout, stderr, outcome.timed_out, tuple(outcome.notes))


@contextlib.contextmanager
def standard_input(text: str | None) -> Iterator[int]:
    """A file, not a pipe, so that it never matters how much of it the command reads."""
    if not text:
        with open(os.devnull, "rb") as nothing:
            yield nothing.fileno()
        return
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("input"), "w+b") if in_memory else tempfile.TemporaryFile() as file:
        file.write(text.encode(errors="replace"))
        file.seek(0)
        yield file.fileno()


def _check_loans(workspace: WorkspacePolicy, kinds: tuple[Credential, ...]) -> None:
    for kind in kinds:
        for flag in workspace.permissions.lacks(Permissions.of([kind], workspace.root)).flags():
            workspace.refuse(f"This run may not use the user's {kind} credential.", flag)


def _argv(command: Command) -> list[str]:
    argv = [_shell(), "-c", command.line] if isinstance(command.line, str) else list(command.line)
    if not argv or not argv[0]:
        raise ToolError("The command is empty.")
    if any(not name or "=" in name for name in command.env):
        raise ToolError("The name of a variable cannot be empty or hold `=`.")
    for word in [*argv, *(name + value for name, value in command.env.items())]:
        if "\0" in word or re.search("[\ud800-\udc7f\udd00-\udfff]", word):
            raise ToolError(
                "A command and its variables cannot hold a NUL character or half of a surrogate pair."
            )
        if len(os.fsencode(word)) > MAX_ARGUMENT_BYTES:
            raise ToolError(
                "The command, or one of its arguments or variables, is over the limit of "
                f"{MAX_ARGUMENT_BYTES:,} bytes. Put the long text in a file."
            )
    return argv


@cache
def _shell() -> str:
    return "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
