import operator
import sqlite3
from typing import Annotated, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from work import DATABASE, MOST_STEPS, finish, job, mark, step


class Count(TypedDict):
    count: Annotated[int, operator.add]


def as_graph(saver):
    from langgraph.graph import END, START, StateGraph
    from langgraph.types import Send

    graph = StateGraph(Count)
    graph.add_node("step", lambda state: {"count": step(state["count"]) - state["count"]})
    if job.kind == "at once":
        graph.add_conditional_edges(START, lambda _: [Send("step", {"count": n}) for n in range(job.steps)])
    else:
        graph.add_edge(START, "step")
        graph.add_conditional_edges("step", lambda state: "step" if state["count"] < job.steps else END)
    return graph.compile(saver)


def as_tasks(saver):
    from langgraph.func import entrypoint, task

    durable = task(step)

    @entrypoint(checkpointer=saver)
    def tasks(_):
        started = (durable(number) for number in range(job.steps))
        results = [each.result() for each in (list(started) if job.kind == "at once" else started)]
        return {"count": len(set(results))}

    return tasks


connection = sqlite3.connect(DATABASE, check_same_thread=False)
saver = SqliteSaver(connection)
saver.setup()
if "no fsync" in job.options:
    connection.execute("PRAGMA synchronous = NORMAL")
work = (as_tasks if "@task" in job.options else as_graph)(saver)
config = {"recursion_limit": MOST_STEPS, "configurable": {"thread_id": "work"}}
mark("begin")
state = work.invoke(None if "resuming" in job.options else {"count": 0}, config, durability="sync")
mark("end")
assert connection.execute("SELECT count(*) FROM writes").fetchone()[0] >= job.steps
finish(state["count"])
