"""The child process of local.py: downloads a model, loads it, and answers in Chat Completions chunks."""

import json
import os
import re
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

AT_ONCE = 8
MODEL_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
OTHER_FORMATS = ["*/*", "consolidated*"]

_CANNOT_RUN = (
    "the embedded engine cannot run it: {}\nServe it with llama.cpp or Ollama, or choose another model."
)


class Unusable(Exception):
    """Its message says what to do."""


class Engine:
    def __init__(self, source: str) -> None:
        self._output = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # What the libraries print must not land among the replies.
        self._writing, self._asking = threading.Lock(), threading.Lock()
        self._threads = ThreadPoolExecutor(AT_ONCE)
        self._folder = self._threads.submit(_find, source)
        self._runner: Future[Any] = self._threads.submit(lambda: _load(self._folder.result()))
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
            if body.get("tools") and "tools" not in _template(self._folder.result()):
                raise Unusable(
                    "its chat template has no place for tools, so it would never see them. Choose a model "
                    "that is trained to call tools, or give the agent tools=[]."
                )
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
            message = (
                str(error) if status == 413 or isinstance(error, Unusable) else _CANNOT_RUN.format(error)
            )
            self._send(number, json.dumps({"error": {"code": status, "message": message}}))

    def _send(self, number: str, text: str) -> None:
        with self._writing:
            print(number, text, file=self._output, flush=True)


def _load(folder: Path) -> Any:
    # The engine's errors reach us as exceptions. It would also print them, and add its stack to them.
    os.environ.setdefault("RUST_LOG", "off")
    os.environ.update(RUST_BACKTRACE="0", RUST_LIB_BACKTRACE="0")
    import mistralrs

    which: Any = mistralrs.Which.Plain(model_id=str(folder))
    return mistralrs.Runner(which=which, token_source="none")


def _find(source: str) -> Path:
    folder = Path(source if os.path.isabs(source) else _download(source))
    if missing := what_is_missing(folder):
        raise Unusable(f"{folder} lacks {missing}. Download the model again, or choose another.")
    return folder


def what_is_missing(folder: Path) -> str | None:
    """None for a whole model. A stopped download leaves files out, and a stopped copy cuts one short."""
    if not (weights := sorted(folder.glob("*.safetensors"))):
        return "its weights (*.safetensors)"
    needed = ["config.json"]
    if shard := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.safetensors)", weights[0].name):
        numbers = range(min(int(shard[2]), 1), int(shard[4]) + 1)
        needed += [f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}" for number in numbers]
    if absent := next((name for name in needed if not (folder / name).is_file()), None):
        return absent
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "tekken.json")):
        return "tokenizer.json"
    if cut := next((path for path in weights if not _is_whole(path)), None):
        return f"the end of {cut.name}"
    return None if _template(folder) else "a chat template"


def _is_whole(weights: Path) -> bool:
    """The file begins with the length of its index, which says where each tensor ends."""
    try:
        with weights.open("rb") as file:
            size = weights.stat().st_size
            index = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), size)))
            ends = (entry["data_offsets"][1] for name, entry in index.items() if name != "__metadata__")
            return bool(file.tell() + max(ends, default=0) <= size)
    except (OSError, ValueError, LookupError):
        return False


def _template(folder: Path) -> str:
    if (own := folder / "chat_template.jinja").is_file():
        return own.read_text("utf-8")
    holders = filter(Path.is_file, (folder / "chat_template.json", folder / "tokenizer_config.json"))
    return "".join(str(json.loads(path.read_bytes()).get("chat_template") or "") for path in holders)


def _download(repo: str) -> str:
    from huggingface_hub import snapshot_download

    files: dict[str, Any] = {"allow_patterns": MODEL_FILES, "ignore_patterns": OTHER_FORMATS}
    try:
        folder = str(snapshot_download(repo, local_files_only=True, **files))
        if not what_is_missing(Path(folder)):
            return folder
    except OSError:
        pass  # Not here yet, or not all of it.
    print(f"Downloading {repo} from Hugging Face, once.", file=sys.stderr, flush=True)
    try:
        folder = str(snapshot_download(repo, **files))
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        advice = "Check the name and the network; a gated model needs HF_TOKEN."
        raise Unusable(f"cannot download it: {cause}\n{advice}") from None
    _remove_partial_copies(Path(folder).parents[1] / "blobs")
    return folder


def _remove_partial_copies(blobs: Path) -> None:
    """The hub's client starts a stopped download again in a new file, and leaves the old gigabytes behind."""
    for partial in blobs.glob("*.incomplete"):
        if (blobs / partial.name.partition(".")[0]).exists():
            partial.unlink(missing_ok=True)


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
        temperature=body.get("temperature"),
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
