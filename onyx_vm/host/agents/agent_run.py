"""Runs one agent of a program on the harness, with the journal as its session."""

import asyncio
import dataclasses
import functools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

from harness.agent import Agent
from harness.confinement.workspace import Workspace
from harness.errors import ConfigError, Refused, ToolError
from harness.events import Done, Retry, TextDelta, ToolStart
from harness.messages import Assistant, Entry, Summary, ToolResult, User, storable
from harness.output import Output
from harness.pairing import repair
from harness.providers.base import Model
from harness.providers.catalog import unset_role_note
from harness.providers.downloads import check_download
from harness.tools.attachments import with_attachments
from harness.tools.base import Tool, ToolOutput
from onyx_vm import errors
from onyx_vm.host.agents.agent_files import AgentFile
from onyx_vm.host.agents.approval import with_approval
from onyx_vm.host.agents.briefing import read_briefing
from onyx_vm.host.agents.prompt import FolderInstructions, system_for
from onyx_vm.host.agents.shared import Shared, Thread
from onyx_vm.host.context import Context
from onyx_vm.host.effects import secrets
from onyx_vm.host.meter import StepMeter
from onyx_vm.host.placement import Placement
from onyx_vm.host.step import Step, StepError
from onyx_vm.host.tracking import access
from onyx_vm.model.protocol import APPROVAL, EXTERNAL_AGENTS, Callback, Function, Reply, RunAgent, encode
from onyx_vm.model.records import AgentStart, Recipe, Reused, Row, Setup, Waiting, WaitReason, entries_of
from onyx_vm.model.steps import label
from onyx_vm.store.journal import read_rows

DEFAULT_MAX_STEPS = 100

_TRY_AGAIN = "You stopped here before ({}). The cause may have been put right since. Try again."


class AgentRun:
    """One agent, and the harness's `Session` for it."""

    def __init__(self, context: Context, placement: Placement, shared: Shared, step: Step[RunAgent]) -> None:
        self.context, self.placement, self.shared = context, placement, shared
        self.env, self.run, self.scheduler = context.env, context.run, context.scheduler
        self.step, self.body = step, step.body
        self.entries: list[Entry] = []
        self.meter = self._new_meter()
        main = self.env.options.main_agent
        self._main = main if main and main.step == step.name.partition("#")[0] else None
        self._has_slot = False
        self._calls = (0, 0)

    def _new_meter(self) -> StepMeter:
        if not self.shared.is_batched(self.step):
            return StepMeter(self.context, self.step, self._while_paused)
        if self.body.type in EXTERNAL_AGENTS:
            raise ConfigError(f"A {self.body.type} agent cannot wait for a batch. Give it batch=False.")
        from onyx_vm.host.agents.batching import BatchMeter

        return BatchMeter(self.context, self.step, self._while_paused, self.shared.batches, self)

    def append(self, entry: Entry) -> None:
        self.entries.append(entry)
        if not self.run.is_stopping:
            kind = "tool_call" if isinstance(entry, ToolResult) else "message"
            self.run.journal.add(kind, self.step.name, self.step.source, encode(entry))

    async def sync(self) -> None:
        if not self.meter.open:
            await self._while_paused()
        await self.run.journal.sync()

    async def perform(self) -> Any:
        run, step = self.run, self.step
        file = self.shared.file(self.body.type)
        model = self._model()
        if not self.meter.awaits_reply:
            await self.take_slot()
        try:
            started = step.recorded(AgentStart.kind)
            used = self.scheduler.time_running_since(started[0].time) if started else 0
            timeout = None if self.body.timeout is None else self.body.timeout - used
            try:
                session = self.env.workspace.session(self.body.thread or step.name)
                async with run.clock.timeout(timeout) as limit, session as workspace:
                    return await self._work(workspace, model, file, started)
            except TimeoutError:
                if not limit.expired():
                    raise
                message = f"The agent was stopped after {self.body.timeout:g} s. Raise its timeout=."
                raise StepError(errors.AgentTimeout, message) from None
            finally:
                await self.context.tracker.after_background(step)
        finally:
            step.inbox = None
            self.drop_slot()
            # The meter points back here, and that cycle would keep the conversation until a collection.
            self.entries = []
            del self.meter

    def _model(self) -> Model:
        models, inherited = self.env.models, self.context.scopes.of(self.step.name).model
        name = None
        for asked in (self.shared.model_name(self.step), inherited):
            for role in models.unset_roles(asked):
                self.shared.warn(unset_role_note(role))
            if name := models.without_unset_roles(asked):
                break
        if self.body.type not in EXTERNAL_AGENTS:
            if not self._main:  # A person chose that one's model.
                check_download(name, models, self.env.config, self.env.workspace.permissions)
            return models.get(name)
        from harness.external import KINDS

        return KINDS[self.body.type].model(models, name, models.without_unset_roles(self.body.model))

    async def _work(
        self, workspace: Workspace, model: Model, file: AgentFile | None, started: list[Row]
    ) -> Any:
        run, step, body = self.run, self.step, self.body
        workspace = narrowed(workspace, body)
        model = await model.with_real_window()
        if self._main and not started and (briefing := await read_briefing(self.env)) != run.briefing:
            run.brief(briefing)
        tools = await self._tools(workspace, file)
        # A resumed agent keeps its prompt: the provider's cache and signatures hang on it.
        system = self._system_of(started[-1]) if started else self._system(workspace, tools, file)
        thread = self.shared.thread_of(step)
        prompt, steps = await self._restore(workspace, thread.entries)
        self._record_start(model, system, tools, file)
        model = self.meter.routing(model, thread.conversation)
        if reply := await self.meter.collect():
            self.append(reply)
        collected = reply is not None
        assert step.inbox is not None
        make: Callable[..., Agent] = Agent
        if body.type in EXTERNAL_AGENTS and model.endpoint:
            from harness.external.agent import ExternalAgent

            make = functools.partial(ExternalAgent, kind=body.type, workspace=workspace)
        agent = make(
            model,
            system,
            tools,
            None if body.output is None else Output(body.output, self._validate),
            session=self,
            meter=self.meter,
            max_steps=body.max_steps or DEFAULT_MAX_STEPS,
            effort=body.effort,
            temperature=body.temperature,
            before_finish=functools.partial(self._call, "until", None) if body.gated else None,
            inbox=step.inbox,
            conversation=thread.conversation,
            context=thread.context,
        )
        try:
            # Another maker's agent has tools of its own, whose calls do not pass through here.
            touched = access.of_whole_agent(workspace) if make is not Agent else None
            return await self.context.tracker.watch(
                step,
                touched,
                lambda: (
                    self._compact(agent) if body.compact else self._drive(agent, prompt, steps, collected)
                ),
            )
        finally:
            # Steering that came too late for this agent is there for its follow-up.
            while agent.inbox:
                self.append(User(storable(agent.inbox.popleft()), kind="steering"))
            self.shared.keep(step, Thread(self.entries, agent.conversation, agent.context))
            if file and not run.is_stopping and not body.compact:
                from harness.memory.tool import enrol

                await asyncio.to_thread(enrol, self.env.project_at(workspace.root), file.name)

    async def _compact(self, agent: Agent) -> str:
        written = [entry for entry in entries_of(self.step.rows or []) if isinstance(entry, Summary)]
        summary = written[-1] if written else await agent.compact()
        return summary.text if summary else ""

    async def _drive(self, agent: Agent, prompt: User | None, steps: int, collected: bool) -> Any:
        run, step, on_text = self.run, self.step, self.env.options.on_text
        stream = agent.stream(prompt, steps=steps + collected, interrupted=not collected)
        try:
            async with aclosing(stream) as events:
                async for event in events:
                    if type(event) is TextDelta:
                        if on_text:
                            on_text(step.name, event.text)
                    elif isinstance(event, ToolStart):
                        await self.take_slot()  # It has none after a batch.
                    elif isinstance(event, Retry):
                        run.record(step, Waiting(WaitReason.RETRY, f"in {event.delay:.1f} s: {event.reason}"))
                    elif isinstance(event, Done):
                        return event.result
        finally:
            step.inbox = None
        raise AssertionError("the loop ends with Done")

    async def _restore(self, workspace: Workspace, earlier: list[Entry]) -> tuple[User | None, int]:
        """Load the conversation so far. Returns what to say next, if anything, and the steps used."""
        step, rows = self.step, self.step.rows or []
        own = repair(entries_of(rows), resuming=True)
        self.entries = self.meter.entries = earlier + own
        _drop_delivered(step.inbox, own)
        if not any(isinstance(entry, User) for entry in own):
            for path in self.body.images:
                await self.context.tracker.before_read(step, access.of_file(workspace, path))
            try:
                return await with_attachments(workspace, self.body.prompt, self.body.images), 0
            except Refused:
                raise
            except ToolError as fault:  # One bad file among many is no fault of the program.
                raise StepError(errors.AgentFailed, str(fault)) from None
        # What a retry took over does not count against this run's steps.
        taken_over = next(iter(step.recorded(Reused.kind)), None)
        since = entries_of([row for row in rows if row.seq > taken_over.seq]) if taken_over else own
        if taken_over and not since and (error := taken_over.read(Reused).after_error):
            return User(_TRY_AGAIN.format(error), kind="reminder"), 0
        return None, sum(isinstance(entry, Assistant) for entry in since)

    async def _tools(self, workspace: Workspace, file: AgentFile | None) -> list[Tool]:
        body, names = self.body, self.body.tools
        if file and file.tools is not None and (names is None or "*" in names):
            usual = [name for name in file.tools if await self._is_available(workspace, name)]
            names = usual + [name for name in names or () if name != "*"]
        memory = (file is not None and names != []) if body.memory is None else body.memory
        tools = await self.env.toolbox.select(
            workspace,
            names,
            read_only=body.type == "read",
            meter=self.meter,
            agent=file.name if file else None,
            memory=memory,
            skills=body.memory is not False,
        )
        pool_name = body.on or self.context.scopes.of(self.step.name).pool
        if pool_name and (pool := self.placement.pool(self.context, pool_name)):
            # Only the shell needs the other machine. The other tools see the same files from here.
            tools = [pool.shell(self.step, tool) if tool.name == "shell" else tool for tool in tools]
        tools = [self._watched(workspace, tool) for tool in tools]
        if body.type != "read":
            tools = [tool if tool.read_only else self._changing(tool) for tool in tools]
        if body.instructions:
            folders = FolderInstructions(self.run.briefing.instructions, workspace, lambda: self.entries)
            tools = [folders.attach(tool) for tool in tools]
        if body.approves or self.env.options.approve_call:
            tools = with_approval(tools, self.step, self.scheduler, self._approve)
        if file and file.limits:
            tools = file.limits.apply(tools)
        own = {function.name: self._program_tool(function) for function in body.functions}
        if self._main:
            own |= {tool.name: tool for tool in self._main.tools(workspace)}
            if self.env.options.approve_call:  # Its cells can run commands too.
                own = {
                    tool.name: tool
                    for tool in with_approval([*own.values()], self.step, self.scheduler, self._approve)
                }
        return [tool for tool in tools if tool.name not in own] + list(own.values())

    def _watched(self, workspace: Workspace, tool: Tool) -> Tool:
        def call(arguments: dict[str, Any]) -> Awaitable[str | ToolOutput]:
            touched = access.of_tool(workspace, tool, arguments)
            return self.context.tracker.watch(self.step, touched, lambda: tool.function(arguments))

        return dataclasses.replace(tool, function=call)

    def _changing(self, tool: Tool) -> Tool:
        def call(arguments: dict[str, Any]) -> Awaitable[str | ToolOutput]:
            return self.placement.changing(self.context, self.step, lambda: tool.function(arguments))

        return dataclasses.replace(tool, function=call)

    async def _is_available(self, workspace: Workspace, name: str) -> bool:
        """An agent file may list tools that this run does not have, such as the web without a network."""
        try:
            return bool(await self.env.toolbox.select(workspace, [name]))
        except ConfigError as error:
            is_optional = name.startswith(("web_", "kb_", "skill", "generate_")) or "__" in name
            if not is_optional:
                self.shared.warn(f"The agent {self.body.type} goes on without a tool that it lists. {error}")
            return False

    def _system(self, workspace: Workspace, tools: list[Tool], file: AgentFile | None) -> str:
        added = self.env.toolbox.instructions(workspace, tools, agent=file.name if file else None)
        if self.body.type in EXTERNAL_AGENTS and tools:
            from harness.external import OWN_TOOLS

            added = f"{OWN_TOOLS}\n\n{added}".strip()
        return system_for(self.body, file, self.run.briefing, workspace, tools, added)

    def _system_of(self, start: Row) -> str:
        (setup,) = read_rows(self.run.store, self.run.number, start.read(AgentStart).setup, limit=1)
        return setup.read(Setup).system

    def _record_start(self, model: Model, system: str, tools: list[Tool], file: AgentFile | None) -> None:
        run, setups = self.run, self.shared.setups
        key = (system, model.context, encode(self.body.functions), *(tool.name for tool in tools))
        if key not in setups:
            described = [Function(tool.name, tool.description, tool.schema) for tool in tools]
            setups[key] = run.record(self.step, Setup(system, described, model.context)).seq
        if digest := self.shared.recipe(self.step):
            run.record(self.step, Recipe(digest))
        run.record(self.step, AgentStart(model.name, setups[key], file.name if file else None))

    def _program_tool(self, function: Function) -> Tool:
        async def call(arguments: dict[str, Any]) -> Any:
            await self._while_paused()
            if function.name == "state":
                return await self._call(function.name, arguments)
            # It may start agents, which would wait for this one's slot forever.
            async with self._without_slot():
                return await self._call(function.name, arguments)

        # Repeatable, because the call is an event: after a crash the guest is inside it again.
        # Contained, because a guest reaches the outside only through steps.
        return Tool(
            function.name, function.description, function.schema, call, repeatable=True, contained=True
        )

    async def _approve(self, call: dict[str, Any]) -> object:
        await self._while_paused()
        # A person may take hours to answer.
        async with self._without_slot():
            verdict = await self._call(APPROVAL, call) if self.body.approves else True
            # A reply is owed only to a cell that a resume found at work, and that was approved before.
            if verdict is True and (person := self.env.options.approve_call) and not self.step.replies:
                with self.scheduler.blocked(self.step):
                    return await person(self.body.name or self.step.name, call["tool"], call["arguments"])
            return verdict

    async def _validate(self, value: Any) -> Any:
        await self._call("finish", value)
        return value

    async def _call(self, name: str, arguments: Any) -> Any:
        # Named by its place in the conversation, which is the same when the agent is resumed.
        place, count = len(self.entries), self._calls[1]
        self._calls = (place, count := count + 1 if self._calls[0] == place else 0)
        call = f"{self.step.name}/{label(name)}#{place}{f'.{count}' if count else ''}"
        reply = await self.context.calls.make(self.step, call, Callback(name, arguments, self.step.live))
        if why := secrets.refusal(str(reply.error or reply.value), self.run.launch.secret_token):
            reply = Reply(error=why)
        if reply.error is not None:
            raise ToolError(reply.error) if name != "until" else StepError(errors.InvalidProgram, reply.error)
        return reply.value

    async def _while_paused(self) -> None:
        if self.scheduler.is_paused(self.step.name):
            async with self._without_slot():
                await self.scheduler.while_paused(self.step)

    @asynccontextmanager
    async def _without_slot(self) -> AsyncIterator[None]:
        self.drop_slot()
        try:
            yield
        except Exception:
            await self.take_slot()
            raise
        await self.take_slot()

    async def take_slot(self) -> None:
        if self._main or self._has_slot:
            return
        slots = self.shared.slots
        if slots.locked():
            self.run.record(self.step, Waiting(WaitReason.SLOT))
        with self.scheduler.blocked(self.step):
            await slots.acquire()
        self._has_slot = True

    def drop_slot(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self.shared.slots.release()


def narrowed(workspace: Workspace, body: RunAgent) -> Workspace:
    return workspace.narrow(
        cwd=body.cwd, read_only=body.type == "read", net=body.net, writable=body.writable, hidden=body.hidden
    )


def _drop_delivered(inbox: deque[str] | None, entries: list[Entry]) -> None:
    """A resumed inbox holds all that was ever sent, and the model has seen some of it."""
    for entry in entries:
        if inbox and isinstance(entry, User) and entry.kind == "steering" and entry.text in inbox:
            inbox.remove(entry.text)
