import asyncio
import sqlite3

from dbos import DBOS, SetWorkflowID
from work import DATABASE, finish, job, mark, step

connection = sqlite3.connect(DATABASE)
connection.execute("PRAGMA journal_mode = WAL")
if "no fsync" in job.options:
    from sqlalchemy import Engine, event

    event.listen(Engine, "connect", lambda opened, _: opened.execute("PRAGMA synchronous = NORMAL"))
DBOS(config={"name": "work", "system_database_url": f"sqlite:///{DATABASE}", "log_level": "WARNING"})
durable = DBOS.step()(step)


@DBOS.step()
async def durable_async(number):
    return step(number)


@DBOS.workflow()
def in_sequence():
    return len({durable(number) for number in range(job.steps)})


@DBOS.workflow()
async def at_once():
    return len(set(await asyncio.gather(*(durable_async(number) for number in range(job.steps)))))


DBOS.launch()
mark("begin")
with SetWorkflowID("work"):
    if "resuming" in job.options:
        count = DBOS.retrieve_workflow("work").get_result(polling_interval_sec=0.01)
    else:
        count = asyncio.run(at_once()) if job.kind == "at once" else in_sequence()
mark("end")
assert connection.execute("SELECT count(*) FROM operation_outputs").fetchone()[0] >= job.steps
finish(count)
