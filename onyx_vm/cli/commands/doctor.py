"""Check the set-up. It contacts only the providers that are set up, and only --live costs money."""

import argparse
import asyncio
import contextlib
import re
import shutil
import tempfile
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal

from harness import sandbox
from harness.config import onyx_home
from harness.confinement.backends.mechanism import in_force
from harness.confinement.backends.weaknesses import bubblewrap_fix, landlock_weaknesses
from harness.confinement.policy import Permissions
from harness.confinement.workspace import Workspace
from harness.errors import ConfigError, HarnessError, ProviderError
from harness.learned.proposals import proposals
from harness.learning.settings import LearningSettings, switch_of
from harness.providers.catalog import Models
from harness.providers.vendors import Vendor
from harness.redaction import redact
from onyx_vm.cli.live import Trials, Unsupported
from onyx_vm.cli.mcp_import import USUAL_FILES, servers_in
from onyx_vm.config import Config
from onyx_vm.console import plain, print_json, say
from onyx_vm.service import Onyx, learning

ANSWER_SECONDS, TRIAL_SECONDS = 15, 180


@dataclass
class Finding:
    name: str
    status: Literal["ok", "off", "problem"]
    """`off` is what is not set up, and need not be."""
    detail: str


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list of {name, status, detail}")
    parser.add_argument(
        "--live", action="store_true", help="also try each configured model, for a few cents each"
    )


def main(args: argparse.Namespace) -> int:
    findings = asyncio.run(examine())
    if args.live:
        findings += asyncio.run(try_models())
    if args.json:
        print_json(findings)
    else:
        width = max(len(each.name) for each in findings)
        for each in findings:
            detail = plain(each.detail).replace("\n", "\n" + " " * (width + 11))
            print(f"{each.status:<7}  {plain(each.name):<{width}}  {detail}")
    return int(any(each.status == "problem" for each in findings))


async def examine() -> list[Finding]:
    commands = await _tried("command sandbox", _command_sandbox())
    sandboxes = [_guest_sandbox(), commands, *_landlock(commands), _git()]
    path = onyx_home() / "config.toml"
    try:
        config = Config.load()
        config.section("permissions", Permissions)
        models = Models(config)
    except HarnessError as error:
        return [Finding("config", "problem", redact(str(error))), *sandboxes]
    try:
        vendors = list(models.vendors.values())
        ready = [vendor for vendor in vendors if models.is_set_up(vendor)]
        return [
            Finding("config", "ok", str(path) if path.exists() else f"the defaults, as there is no {path}"),
            await _tried("model", _model(models, None)),
            *[await _tried(f"role {role}", _model(models, role)) for role in config.roles],
            *await asyncio.gather(*(_tried(f"provider {each.name}", _key(models, each)) for each in ready)),
            *(_not_set_up(vendor) for vendor in vendors if vendor not in ready),
            await _tried("store", _store(config)),
            _learning(config),
            *_servers_to_import(config),
            *sandboxes,
        ]
    finally:
        await models.aclose()


async def try_models() -> list[Finding]:
    try:
        models = Models(Config.load())
        names = models.configured()
    except ConfigError:
        return []  # `examine` has said why.
    say(f"Making real calls to {', '.join(names)}. A model with a price costs a few cents.")
    findings, spent = [], Decimal(0)
    async with contextlib.aclosing(models):
        for name in names:
            try:
                trials = Trials(models.get(name))
            except ConfigError as error:
                findings.append(Finding(name, "problem", str(error)))
                continue
            for what, trial in trials.all.items():
                findings.append(await _tried(f"{name} {what}", trial(), TRIAL_SECONDS))
                if not trials.has_answered:
                    break
            spent += trials.spent
    say(f"The calls cost ${spent:.4f}.")
    return findings


async def _tried(name: str, trial: Awaitable[str], seconds: float = ANSWER_SECONDS) -> Finding:
    try:
        async with asyncio.timeout(seconds):
            return Finding(name, "ok", await trial)
    except TimeoutError:
        return Finding(name, "problem", f"No answer within {seconds} s.")
    except Unsupported as lack:
        return Finding(name, "off", str(lack))
    except (HarnessError, OSError) as error:
        return Finding(name, "problem", redact(str(error)))


async def _model(models: Models, role: str | None) -> str:
    model = models.get(role)
    return ", then ".join(each.name for each in (model, *model.fallbacks))


async def _key(models: Models, vendor: Vendor) -> str:
    try:
        await models.validate_auth(vendor)
    except ProviderError as error:
        # Its message starts with a model's name, and no model was asked for.
        raise ConfigError(re.sub(r"^\S+/\S*: ", "", str(error))) from None
    credential = vendor.api_key_env or ("the sign-in" if vendor.login else None)
    credential = "the account's credentials" if vendor.cloud else credential
    return f"it accepts {credential}" if credential else "it answers, with no key"


def _not_set_up(vendor: Vendor) -> Finding:
    how = f"onyx login {vendor.login}" if vendor.login else f"--model {vendor.name}/NAME"
    if vendor.cloud:
        return Finding(f"provider {vendor.name}", "off", f"{how}, with that cloud's usual credentials")
    return Finding(
        f"provider {vendor.name}", "off", f"export {vendor.api_key_env}" if vendor.api_key_env else how
    )


async def _store(config: Config) -> str:
    with Onyx(config=config) as onyx:
        return f"{onyx.store.where}, writable; runs: {onyx.check_store():,}"


def _learning(config: Config) -> Finding:
    try:
        LearningSettings.of(config)
        project = learning.project_here()
        switch, waiting = switch_of(project), len(proposals(project))
    except HarnessError as error:
        return Finding("learning", "problem", str(error))
    review = f"; waiting for review: {waiting} (onyx learn queue)" if waiting else ""
    if switch and switch.on:
        return Finding("learning", "ok", f"on for this project{review}")
    return Finding("learning", "off", f"onyx learn start{review}")


def _servers_to_import(config: Config) -> Iterator[Finding]:
    for path in filter(Path.is_file, map(Path, USUAL_FILES)):
        try:
            if names := [name for name in servers_in(path) if name not in config.mcp]:
                how = f"Its servers ({', '.join(names)}) are not used until you run: onyx mcp import {path}"
                yield Finding(str(path), "off", how)
        except HarnessError as error:
            yield Finding(str(path), "off", str(error))


def _guest_sandbox() -> Finding:
    if name := sandbox.guest_sandbox():
        return Finding("program sandbox", "ok", name)
    why = "This system has no Landlock (Linux 5.13 or later) or Seatbelt, so a run needs --unconfined."
    return Finding("program sandbox", "problem", why)


async def _command_sandbox() -> str:
    name = in_force().name
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Workspace(Path(folder).resolve())) as workspace,
    ):
        done = await workspace.run(["true"])
    if done.code:
        raise ConfigError(f"{name} is there, but a command under it fails: {done.stderr.strip()}")
    return name


def _landlock(sandbox: Finding) -> list[Finding]:
    if sandbox.detail != "landlock":
        return []
    weaker = "".join(f"- {weakness}\n" for weakness in landlock_weaknesses())
    return [Finding("bubblewrap", "off", f"Landlock is weaker:\n{weaker}{bubblewrap_fix()}")]


def _git() -> Finding:
    path = shutil.which("git")
    return Finding("git", "ok", path) if path else Finding("git", "off", "worktrees and autoresearch need it")
