"""The server's side of the three APIs: how a request reads, and how a reply is streamed."""

import time
from functools import cached_property

import msgspec

from harness.messages import Text, Thinking, ToolCall

PATHS = {"/chat/completions": "openai-chat", "/responses": "openai-responses", "/messages": "anthropic"}
APIS = list(PATHS.values())


class Seen:
    def __init__(self, path, headers, raw):
        self.path, self.headers, self.raw, self.time = path, headers, raw, time.monotonic()
        self.api = next((api for end, api in PATHS.items() if path.partition("?")[0].endswith(end)), None)
        self.number = None

    def __repr__(self):
        return f"<{self.path} {self.raw[-300:]}>"

    @cached_property
    def body(self):
        return msgspec.json.decode(self.raw)

    @cached_property
    def _everything(self):
        found = [("system", _text(self.body.get("system") or self.body.get("instructions")))]
        for item in self.body.get("messages") or self.body["input"]:
            role, content = item.get("role"), item.get("content")
            if item.get("type") == "function_call_output":
                found.append(("tool", _text(item["output"])))
            elif role == "user" and self.api == "anthropic" and isinstance(content, list):
                found += [("tool", _text(b.get("content"))) for b in content if b["type"] == "tool_result"]
                found += [("user", block["text"]) for block in content if block["type"] == "text"]
            elif role:
                found.append((role, _text(content)))
            elif item["type"] == "function_call" and found[-1][0] != "assistant":
                found.append(("assistant", ""))
        return found

    def _texts(self, *roles):
        return [text for role, text in self._everything if role in roles]

    model = property(lambda self: self.body["model"])
    messages = property(lambda self: [m for m in self._everything if m[0] not in ("system", "developer")])
    system = property(lambda self: "".join(self._texts("system", "developer")))
    users = property(lambda self: self._texts("user"))
    results = property(lambda self: self._texts("tool"))
    prompt = property(lambda self: self.users[0])
    last = property(lambda self: self._everything[-1][1])
    text = property(lambda self: "\n".join(text for _, text in self._everything))
    turn = property(lambda self: len(self._texts("assistant")))

    @property
    def max_output(self):
        names = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        return next((self.body[name] for name in names if name in self.body), None)

    @property
    def tools(self):
        groups = [tool.get("tools") or [tool.get("function", tool)] for tool in self.body.get("tools", ())]
        return {t["name"]: t.get("parameters") or t.get("input_schema") for group in groups for t in group}

    @property
    def schema(self):
        holder = (
            self.body.get("response_format") or self.body.get("text") or self.body.get("output_config", {})
        )
        return (holder.get("json_schema") or holder.get("format") or {}).get("schema")


def _text(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def _pieces(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def data(value):
    return b"data: %b\n\n" % msgspec.json.encode(value)


def event(kind, **fields):
    return b"event: %b\n%b" % (kind.encode(), data({"type": kind, **fields}))


def chunk(finish_reason=None, **delta):
    return _chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])


def _chunk(**fields):
    return data({"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m", **fields})


def _has_calls(reply):
    return any(isinstance(part, ToolCall) for part in reply.parts)


def chat(reply, usage):
    events, index = [chunk(role="assistant", content=None)], 0
    for part in reply.parts:
        if isinstance(part, ToolCall):
            opening = {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": ""}}
            rest = [{"function": {"arguments": piece}} for piece in _pieces(part.arguments, reply.piece)]
            events += [chunk(tool_calls=[{"index": index, **delta}]) for delta in (opening, *rest)]
            index += 1
        else:
            field = "content" if isinstance(part, Text) else "reasoning_content"
            events += [chunk(**{field: piece}) for piece in _pieces(part.text, reply.piece)]
    reasons = {"end": "tool_calls" if index else "stop", "length": "length", "refusal": "content_filter"}
    ending = [chunk(reasons[reply.stop])]
    if usage:
        counts = {
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "prompt_tokens_details": _cached(usage),
        }
        ending.append(_chunk(choices=[], usage=counts))
    return events, [*ending, b"data: [DONE]\n\n"]


def _cached(usage):
    return {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write}


def responses(reply, usage):
    response = {"id": "resp_1", "object": "response", "status": "in_progress", "output": []}
    events, output = [event("response.created", response=response)], []
    for index, part in enumerate(reply.parts):
        if isinstance(part, ToolCall):
            kind, text, empty = "function_call_arguments", part.arguments, {"arguments": ""}
            item = {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": text}
        elif isinstance(part, Thinking):
            kind, text, empty = "reasoning_summary_text", part.text, {"summary": [], "encrypted_content": ""}
            summary = [{"type": "summary_text", "text": text}]
            item = {"type": "reasoning", "summary": summary, "encrypted_content": part.opaque}
        else:
            kind, text, empty = "output_text", part.text, {"content": []}
            content = [{"type": "output_text", "text": text, "annotations": []}]
            item = {"type": "message", "role": "assistant", "status": "completed", "content": content}
        item["id"] = f"item_{index}"
        place = {"output_index": index, "item_id": item["id"], "content_index": 0}
        events.append(event("response.output_item.added", output_index=index, item=item | empty))
        events += [event(f"response.{kind}.delta", **place, delta=p) for p in _pieces(text, reply.piece)]
        events.append(event("response.output_item.done", output_index=index, item=item))
        output.append(item)
    response |= {"status": "completed", "output": output}
    if reply.stop != "end":
        reason = "max_output_tokens" if reply.stop == "length" else "content_filter"
        response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    if usage:
        response["usage"] = {
            "input_tokens": usage.input,
            "output_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "input_tokens_details": _cached(usage),
            "output_tokens_details": {"reasoning_tokens": 0},
        }
    return events, [event(f"response.{response['status']}", response=response)]


def anthropic(reply, usage):
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": []}
    if usage:
        message["usage"] = {
            "input_tokens": usage.input - usage.cache_read - usage.cache_write,
            "cache_read_input_tokens": usage.cache_read,
            "cache_creation_input_tokens": usage.cache_write,
            "output_tokens": 1,
        }
    events = [event("message_start", message=message), event("ping")]
    for index, part in enumerate(reply.parts):
        if isinstance(part, ToolCall):
            block = {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
            kind, field, text = "input_json_delta", "partial_json", part.arguments
        else:
            field = "text" if isinstance(part, Text) else "thinking"
            block, kind, text = {"type": field, field: ""}, f"{field}_delta", part.text
        deltas = [{"type": kind, field: piece} for piece in _pieces(text, reply.piece)]
        if isinstance(part, Thinking):
            deltas.append({"type": "signature_delta", "signature": part.opaque or ""})
        events.append(event("content_block_start", index=index, content_block=block))
        events += [event("content_block_delta", index=index, delta=delta) for delta in deltas]
        events.append(event("content_block_stop", index=index))
    end = "tool_use" if _has_calls(reply) else "end_turn"
    reason = {"end": end, "length": "max_tokens", "refusal": "refusal"}[reply.stop]
    counts = {"usage": {"output_tokens": usage.output}} if usage else {}
    return events, [event("message_delta", delta={"stop_reason": reason}, **counts), event("message_stop")]


STREAMS = {"openai-chat": chat, "openai-responses": responses, "anthropic": anthropic}
