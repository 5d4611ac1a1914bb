"""`repl()`: cells of model-written code, in a guest of their own."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from onyx_vm.api.functions import call, name_of
from onyx_vm.api.values import jsonable
from onyx_vm.errors import OrchestrationError
from onyx_vm.guest.callbacks import answering
from onyx_vm.guest.loop import BRANCH, LOOP
from onyx_vm.guest.requests import at_step, effect, new_step, request
from onyx_vm.protocol import CloseRepl, OpenRepl, RunCell

Lent = Mapping[str, Callable[..., Any]] | Sequence[Callable[..., Any]]


class CellOutput(str):
    """What a cell printed, then the value of its last expression or what it raised."""

    error: str | None = None
    """The name of the error that ended it."""


class Repl:
    def __init__(self, variables: Mapping[str, Any], functions: Lent, cleanup: AsyncExitStack) -> None:
        named = functions if isinstance(functions, Mapping) else {name_of(each): each for each in functions}
        self._functions = named
        self._opening = OpenRepl(jsonable(dict(variables)), list(named))
        self._cleanup = cleanup
        self._step = ""
        self._lost = False

    @effect
    async def run(self, code: str) -> CellOutput:
        """Run one cell. Its mistakes are in what comes back, and are never raised."""
        if self._lost:
            self._lost = False
            await self._open()
        result = (await request(new_step("cell"), RunCell(self._step, code), changes=True)).value
        self._lost = result.get("lost", False)
        output = CellOutput(result["text"])
        output.error = result["error"]
        return output

    async def _open(self) -> None:
        self._step = new_step("repl")
        await self._cleanup.enter_async_context(answering(self._step, self._answer))
        self._cleanup.callback(LOOP.send, self._step, CloseRepl())
        await request(self._step, self._opening)

    async def _finish(self) -> None:
        step = new_step("cell")
        if not self._lost and (failures := (await request(step, RunCell(self._step, None))).value["text"]):
            raise at_step(OrchestrationError(f"Something that a cell started failed.\n{failures}"), step)

    async def _answer(self, name: str, arguments: Any) -> Any:
        args, kwargs = arguments
        return jsonable(await call(self._functions[name], *args, **kwargs))


@asynccontextmanager
async def repl(variables: Mapping[str, Any] | None = None, functions: Lent = ()) -> AsyncIterator[Repl]:
    """Cells get copies of `variables`, as JSON data, and can await `functions`, which run out here."""
    source = BRANCH.get().source = LOOP.caller()
    async with AsyncExitStack() as cleanup:
        session = Repl(variables or {}, functions, cleanup)
        await session._open()
        yield session
        BRANCH.get().source = source
        await session._finish()
