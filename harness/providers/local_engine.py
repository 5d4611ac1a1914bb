"""The child process of local.py: downloads a model, loads it, and answers in Chat Completions chunks."""

import json
import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

AT_ONCE = 8
MODEL_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
OTHER_FORMATS = ["*/*", "consolidated*"]


class Engine:
    def __init__(self, source: str) -> None:
        self._output = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # What the libraries print must not land among the replies.
        self._writing, self._asking = threading.Lock(), threading.Lock()
        self._threads = ThreadPoolExecutor(AT_ONCE)
        self._runner: Future[Any] = self._threads.submit(_load, source)
        self._wanted: set[str] = set()

    def serve(self) -> None:
        for line in sys.stdin.buffer:
            number, _, body = line.decode().strip().partition(" ")
            if body:
                self._wanted.add(number)
                self._threads.submit(self._answer, number, json.loads(body))
            else:
                self._wanted.discard(number)

    def _answer(self, number: str, body: dict[str, Any]) -> None:
        try:
            runner = self._runner.result()
            if number not in self._wanted:
                return
            with self._asking:  # The runner takes one request at a time, and then works on them together.
                chunks = runner.send_chat_completion_request(_request(body))
            for chunk in chunks:
                if number not in self._wanted:
                    return  # The engine stops generating once nobody holds the stream.
                self._send(number, json.dumps(_plain(chunk)))
            self._send(number, "[DONE]")
        except BaseException as error:  # A Rust panic is no Exception.
            status = 413 if "sequence length is greater" in str(error) else 400
            self._send(number, json.dumps({"error": {"code": status, "message": str(error)}}))

    def _send(self, number: str, text: str) -> None:
        with self._writing:
            print(number, text, file=self._output, flush=True)


def _load(source: str) -> Any:
    os.environ.setdefault("RUST_LOG", "error")
    folder = source if os.path.isabs(source) else _download(source)
    import mistralrs

    which: Any = mistralrs.Which.Plain(model_id=folder)
    return mistralrs.Runner(which=which, token_source="none")


def _download(repo: str) -> str:
    from huggingface_hub import snapshot_download

    files: dict[str, Any] = {"allow_patterns": MODEL_FILES, "ignore_patterns": OTHER_FORMATS}
    try:
        folder = str(snapshot_download(repo, local_files_only=True, **files))
        if any(name.endswith(".safetensors") for name in os.listdir(folder)):
            return folder
    except OSError:
        pass  # Not here yet, or not all of it.
    print(f"Downloading {repo} from Hugging Face, once.", file=sys.stderr, flush=True)
    try:
        return str(snapshot_download(repo, **files))
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        advice = "Check the name and the network; a gated model needs HF_TOKEN."
        raise OSError(f"cannot download it: {cause}\n{advice}") from None


def _request(body: dict[str, Any]) -> Any:
    import mistralrs

    options: dict[str, Any] = {}
    if body["schema"]:
        # With free white space, a small model can fill its whole reply with it.
        grammar = body["schema"] | {"x-guidance": {"whitespace_pattern": " ?"}}
        options |= {"grammar": json.dumps(grammar), "grammar_type": "json_schema"}
    if tools := body.get("tools"):
        options |= {"tool_schemas": list(map(json.dumps, tools)), "tool_choice": mistralrs.ToolChoice.Auto}
    return mistralrs.ChatCompletionRequest(
        model="default",
        messages=[message | {"content": _text(message["content"])} for message in body["messages"]],
        max_tokens=body["max_tokens"],
        reasoning_effort=body.get("reasoning_effort"),
        stream=True,
        **options,
    )


def _text(content: str | list[dict[str, str]] | None) -> str:
    if isinstance(content, list):
        return " ".join(block.get("text", "(this model cannot see images)") for block in content)
    return content or ""


def _plain(chunk: Any) -> dict[str, Any]:
    choice, usage = chunk.choices[0], chunk.usage
    calls = [
        {
            "index": c.index,
            "id": c.id,
            "function": {"name": c.function.name, "arguments": c.function.arguments},
        }
        for c in choice.delta.tool_calls or ()
    ]
    said = {"content": choice.delta.content, "reasoning_content": choice.delta.reasoning_content}
    return {
        "choices": [{"finish_reason": choice.finish_reason, "delta": said | {"tool_calls": calls}}],
        "usage": usage
        and {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens},
    }


if __name__ == "__main__":
    Engine(sys.argv[1]).serve()
    os._exit(0)  # The parent is gone. Do not wait for a download or a reply.
