"""What is compared, on which systems, and what Onyx aims for."""

from dataclasses import dataclass, replace

from peers.referee import Job
from peers.trial import PROGRAM, System


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    job: Job
    systems: tuple[System, ...]
    figure: str
    unit: str
    scale: float = 1
    target: float | None = None
    """How many times better than the best peer."""


def with_option(option: str, *systems: System) -> tuple[System, ...]:
    return tuple(replace(system, options=(*system.options, option)) for system in systems)


ONYX = System("Onyx", PROGRAM)
ON_EACH_API = (
    ONYX,
    System("Onyx, Responses API", PROGRAM, api="openai-responses"),
    System("Onyx, Anthropic API", PROGRAM, api="anthropic"),
)
AGNO = System("Agno", "with_agno.py")
STORING = (AGNO, System("OpenAI Agents", "with_openai_agents.py"), System("LangGraph", "with_langgraph.py"))
AGENTS = (*STORING, System("pydantic-ai", "with_pydantic_ai.py"), System("httpx", "floor.py"))

ONYX_STEPS = (System("Onyx, state update", PROGRAM), System("Onyx, checkpoint", PROGRAM, ("checkpoint",)))
STEPS = (
    System("LangGraph graph", "with_langgraph_steps.py"),
    System("LangGraph @task", "with_langgraph_steps.py", ("@task",)),
    System("DBOS", "with_dbos.py"),
    System("SQLite", "floor_steps.py"),
)


def rows(shrink: int = 1) -> list[Row]:
    """A system that meets one job in several rows runs it once for them all."""
    steps, agents, deltas = 2000 // shrink, 1000 // shrink, 20_000 // shrink
    sequence, at_once = Job("in sequence", steps), Job("at once", steps)
    short, long = (Job(agents=1, rounds=rounds // shrink) for rounds in (50, 500))
    wide, wider = (Job(agents=count, rounds=2, delay=0.2) for count in (agents, agents * 10))
    stream = Job(agents=1, deltas=deltas)

    durable, unsynced = (*ONYX_STEPS, *STEPS), (*ONYX_STEPS, *with_option("no fsync", *STEPS))
    everyone, each_api = (ONYX, *AGENTS), (*ON_EACH_API, *AGENTS)
    defaults = (ONYX, *with_option("defaults", AGNO))
    storing = (ONYX, *with_option("store", *STORING))
    # Importing aiohttp costs a single call more than it saves.
    starting = (ONYX, *with_option("defaults", *AGENTS))
    a_step, fan_out = ("wall", "µs", 1e6 / steps), f"{agents:,} agents of 3 calls at 200 ms"

    def a_round(name: str, job: Job, target: int) -> Row:
        return Row(
            name,
            f"CPU for a round, {job.rounds} rounds",
            job,
            each_api,
            "cpu",
            "ms",
            1e3 / job.rounds,
            target,
        )

    return [
        Row("steps", f"A durable step, {steps:,} in sequence", sequence, durable, *a_step, 5),
        Row("steps", "The same, with the peers' fsync off", sequence, unsynced, *a_step),
        Row("concurrent", f"A durable step, {steps:,} at once", at_once, durable, *a_step, 10),
        a_round("rounds", short, 3),
        a_round("long", long, 10),
        Row("stored", f"Stored for {long.rounds} rounds of 1 KB", long, storing, "stored", "KB", 1e-3),
        Row("agents", f"{fan_out}, wall time", wide, everyone, "wall", "s", target=2),
        Row("agents", f"{agents:,} agents, CPU", wide, everyone, "cpu", "s", target=2),
        Row("agents", f"{agents:,} agents, memory", wide, everyone, "memory", "MB", target=1),
        Row(
            "agents", f"{agents:,} agents, wall time, default settings", wide, defaults, "wall", "s", target=3
        ),
        Row("agents", f"{agents:,} agents, CPU, default settings", wide, defaults, "cpu", "s", target=3),
        Row("scale", f"{agents:,} agents, CPU", wide, (ONYX,), "cpu", "s"),
        Row("scale", f"{wider.agents:,} agents, CPU", wider, (ONYX,), "cpu", "s"),
        Row("scale", f"{wider.agents:,} agents, wall time", wider, (ONYX,), "wall", "s"),
        Row("scale", f"{wider.agents:,} agents, memory", wider, (ONYX,), "memory", "MB"),
        Row("delta", "CPU for a streamed delta", stream, each_api, "cpu", "µs", 1e6 / deltas, 3),
        Row(
            "start",
            "Process start to a finished agent",
            Job(agents=1, marks=False),
            starting,
            "wall",
            "s",
            target=2,
        ),
        Row("rounds", f"Memory, one agent of {short.rounds} rounds", short, everyone, "memory", "MB"),
        Row(
            "resume",
            f"Process start to a new step, after {steps:,} and a kill",
            Job("resume", steps + 1, marks=False),
            (ONYX_STEPS[0], *STEPS),
            "wall",
            "s",
            target=2,
        ),
    ]
