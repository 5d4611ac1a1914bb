"""`onyx chat` and `onyx repl` as a person meets them: on a pseudo-terminal, with a scripted model."""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.project import ONYX
from support.server import ModelServer, Raw, Reply, Usage, call
from support.terminal import CTRL_D, Terminal
from support.wire import STREAMS

STARTS, CELLS, KEYS = 5, 1000, 200
TURNS = (500, 2000)
AGENTS, DELTAS_A_SECOND, STREAM_SECONDS = 100, 50, 20
FAN_OUT = f"hs = [await spawn(prompt='stream', tools=[]) for _ in range({AGENTS})]"


def script(seen):
    if seen.prompt == "stream":
        count = DELTAS_A_SECOND * STREAM_SECONDS
        events, ending = STREAMS[seen.api](Reply("word " * count, piece=5), Usage(10, count))
        return Raw(events + ending, pause=1 / DELTAS_A_SECOND)
    if seen.last.startswith("count"):
        return call("script", code="n = 1")
    return call("script", code=FAN_OUT) if seen.last == "fan out" else "Started."


def serve(home, pipe):
    with ModelServer(script, record=False) as models:
        models.configure(home, f'budget = "none"\nmax_agents = {AGENTS}')
        pipe.send("ready")
        while pipe.recv():
            pipe.send(models.active)


def starts(folder, command, line, answer):
    prompts, answers = [], []
    for _ in range(STARTS):
        began = time.perf_counter()
        with Terminal(folder, command, rows=24) as terminal:
            terminal.wait("\n>")
            prompts.append(time.perf_counter() - began)
            terminal.enter(line, then=answer)
            answers.append(time.perf_counter() - began)
            terminal.press(CTRL_D)
            terminal.exit_status()
    print(f"onyx {command}, until its prompt: {statistics.median(prompts):.2f} s")
    print(f"onyx {command}, until its first answer: {statistics.median(answers):.2f} s")


def cells(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([ONYX, "repl"], cwd=folder, text=True, bufsize=1, **pipes) as process:
        times = []
        for number in range(CELLS + 1):
            began = time.perf_counter()
            process.stdin.write(f"{number} + 1\n")
            assert process.stdout.readline() == f"{number + 1}\n"
            times.append(time.perf_counter() - began)
    report("a cell through a pipe, there and back", times[1:])


def cpu_seconds(folder, *words, typed=""):
    """Of the command and its guests. The model's server is not counted."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([ONYX, *words], cwd=folder, input=typed, text=True, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def long_chats(folder):
    """Every tenth turn runs a cell."""
    for turns in TURNS:
        typed = "".join(f"{'say' if number % 10 else 'count'} {number}\n" for number in range(turns))
        print(f"{turns:,} turns of chat: {cpu_seconds(folder, 'chat', typed=typed):.2f} s of CPU")
        times = [cpu_seconds(folder, "chat", "--continue") for _ in range(STARTS)]
        print(f"--continue after {turns:,} turns: {statistics.median(times):.2f} s of CPU")


def typing(terminal, label):
    times = []
    for number in range(KEYS):
        terminal.raw, began = "", time.perf_counter()
        terminal.press(key := "QXZ"[number % 3])
        while key not in terminal.raw:
            terminal.read()
        times.append(time.perf_counter() - began)
        time.sleep(0.03)
        if number % 50 == 49:
            terminal.press("\x03")
        terminal.read(0)
    report(label, times)


def report(label, times):
    print(f"{label}, median: {statistics.median(times) * 1000:.1f} ms")
    print(f"{label}, 99th percentile: {statistics.quantiles(times, n=100)[98] * 1000:.1f} ms")


def main():
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as folder:
        os.environ["ONYX_HOME"] = home
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        pipe, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=serve, args=(home, theirs), daemon=True).start()
        pipe.recv()

        def streams():
            pipe.send(True)
            return pipe.recv()

        starts(folder, "chat", "hello", "Started.")
        starts(folder, "repl", "6 * 7", "42")
        cells(folder)
        long_chats(folder)
        with Terminal(folder, "chat", rows=24) as terminal:
            terminal.wait("\n>")
            terminal.enter("hello", then="Started.")
            typing(terminal, "a key's echo, idle")
            terminal.enter("fan out", then=lambda: streams() >= AGENTS)
            typing(
                terminal, f"a key's echo, {AGENTS} agents streaming {DELTAS_A_SECOND} pieces a second each"
            )
            assert streams() == AGENTS
        pipe.send(False)


if __name__ == "__main__":
    main()
