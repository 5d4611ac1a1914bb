"""How an agent ends: the `finish` and `give_up` tools, and the verdict on each round."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

import msgspec

from harness.errors import AgentStopped, ToolError
from harness.loop.non_answers import denies_file_access, why_no_answer
from harness.loop.tool_runner import decode_arguments
from harness.messages import Assistant, ToolResult
from harness.output import Output
from harness.tools.base import Tool, tool

OUTPUT_ATTEMPTS = 4
MAX_TRUNCATIONS = 4
MAX_NON_ANSWERS = 3

_FINISH = "End the task with its result. Call it alone, when all the work is done."
_CUT = (
    "Your reply was cut off at the output limit, so it does not count. "
    "Write it again from the start, and more briefly."
)
_CAN_READ = "You can read files. If the task needs one, call read_file now. If not, give your answer again."

Check = Callable[[], Awaitable[str | None]]


@tool(repeatable=True)
async def give_up(kind: Literal["blocked", "failed"], reason: str) -> str:
    """End the task without a result. `blocked`: you lack something that only others can give, such as
    access or a decision. `failed`: you tried, and cannot do it. Give a reason that a person can act on."""
    return "Noted."


@dataclass(frozen=True)
class Finished:
    result: Any


Verdict = Finished | AgentStopped | str | None
"""An ending (which a message in the inbox overrules), a reminder for the model, or None to continue."""


class _Rejected(Enum):
    BY_CHECK = auto()
    """The result was valid, but `before_finish` objected."""


class Ending:
    """Decides after each round whether the agent is done. One serves one `Agent.stream`."""

    def __init__(self, output: Output | None, before_finish: Check | None = None) -> None:
        self._output = output
        self._before_finish = before_finish
        self.tools = [give_up]
        if output:
            self.tools.insert(0, Tool("finish", _FINISH, output.finish_schema, self._finish, repeatable=True))
        self._invalid = self._truncations = self._non_answers = 0
        self._has_tried = False
        """It has called a tool, or has been told to."""
        self._finished: Finished | Exception | _Rejected | None = None
        """What came of this round's `finish`, if its result was valid."""

    async def judge(self, reply: Assistant, results: Sequence[ToolResult], tools: Collection[str]) -> Verdict:
        """`tools` are those on offer. Raises AgentStopped when more attempts are of no use."""
        constrained = not tools
        finished, self._finished = self._finished, None
        if isinstance(finished, Exception):
            raise finished
        if reply.stop == "refusal":
            return AgentStopped("failed", f"The model refused the request. {reply.text}".strip())
        self._truncations = self._truncations + 1 if reply.stop == "length" else 0
        if self._truncations >= MAX_TRUNCATIONS:
            raise AgentStopped(
                "failed",
                f"{self._truncations} replies in a row were cut off at the output limit. "
                "Ask for less at a time, or allow a larger budget or max_output for the model.",
            )
        if self._truncations:
            return None if results else _CUT
        if results:
            self._non_answers, self._has_tried = 0, True
            return await self._judge_calls(reply, results, finished)
        if why := why_no_answer(reply.text, tools):
            return self._ask_again(reply, why, tools)
        if "read_file" in tools and not self._has_tried and denies_file_access(reply.text):
            self._has_tried = True
            return _CAN_READ
        if not self._output:
            return await self._objection() or Finished(reply.text)
        try:
            result = await self._output.from_reply(reply.text, constrained=constrained)
        except ToolError as error:
            self._count_invalid(str(error))
            again = "Reply again, with only the JSON." if constrained else "Give your result with `finish`."
            return f"{_invalid_result_text(error)}\n{again}"
        return await self._objection() or Finished(result)

    def _ask_again(self, reply: Assistant, why: str, tools: Collection[str]) -> str:
        self._non_answers += 1
        if self._non_answers >= MAX_NON_ANSWERS:
            raise AgentStopped(
                "failed",
                f"{reply.model} gave no answer in {self._non_answers} replies. The last did not count, "
                f"as {why}. Use another model, or check that its server supports tool calls.\n"
                f"{reply.text[:500]}".strip(),
            )
        answer = "call `finish` with the result" if self._output and tools else "give your answer"
        # Ollama turns a call with a misspelt name into an empty reply, so the names are given.
        either = f"Call one of your tools ({', '.join(tools)}), or if the work is done, {answer}."
        return f"Your reply does not count, as {why}. {either if tools else f'Now {answer}.'}"

    async def _judge_calls(
        self, reply: Assistant, results: Sequence[ToolResult], finished: Finished | _Rejected | None
    ) -> Verdict:
        names = [each.name for each in self.tools]
        endings = [pair for pair in zip(reply.calls, results, strict=False) if pair[0].name in names]
        accepted = [call for call, result in endings if not result.is_error]
        if not accepted:
            faults = [result.text for call, result in endings if call.name == "finish"]
            if faults and finished is None:
                self._count_invalid(faults[-1])
            return None
        call = accepted[-1]
        if call.name == give_up.name or not self._output:
            said = decode_arguments(call, give_up)
            return AgentStopped(said["kind"], said["reason"])
        if not isinstance(finished, Finished):  # It was accepted before a restart.
            try:
                finished = Finished(await self._output.from_arguments(decode_arguments(call, self.tools[0])))
            except ToolError as error:
                return _invalid_result_text(error)
        # A later call of the same reply may have undone what allowed it to finish.
        return finished if call is reply.calls[-1] else await self._objection() or finished

    async def _finish(self, arguments: dict[str, Any]) -> str:
        assert self._output
        try:
            result = await self._output.from_arguments(arguments)
            objection = await self._objection()
        except ToolError as error:
            raise ToolError(_invalid_result_text(error)) from None
        except Exception as error:
            self._finished = error  # The caller's own check broke, which the model cannot mend.
            raise
        self._finished = _Rejected.BY_CHECK if objection else Finished(result)
        if objection:
            raise ToolError(objection)
        return "Accepted."

    async def _objection(self) -> str | None:
        reason = await self._before_finish() if self._before_finish else None
        return None if reason is None else f"You cannot finish yet: {reason}"

    def _count_invalid(self, faults: str) -> None:
        self._invalid += 1
        if self._invalid >= OUTPUT_ATTEMPTS:
            faults = faults.removeprefix(_invalid_result_text(""))
            raise AgentStopped(
                "failed",
                f"The result did not fit the output type in {self._invalid} attempts. Last:\n{faults}",
            )


def instructions(output: Output | None, *, has_tools: bool) -> str:
    """What the system prompt says about the result. Some servers ignore a request's schema."""
    if output and has_tools:
        return "When the work is done, call `finish` with the result."
    if output and output.reply_schema:
        schema = msgspec.json.encode(output.reply_schema).decode()
        return f"Reply with only JSON that fits this JSON Schema:\n{schema}"
    return ""


def _invalid_result_text(faults: object) -> str:
    return f"The result does not fit the required type. Correct this:\n{faults}"
