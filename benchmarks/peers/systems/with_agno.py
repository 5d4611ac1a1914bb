from agno.agent import Agent
from agno.models.openai import OpenAIChat
from work import DATABASE, job, openai_client, page, run_agents


async def prepare():
    model = OpenAIChat(id="model", base_url=job.url, api_key="unused")
    if "defaults" not in job.options:
        model.async_client = openai_client()
    store = None
    if "store" in job.options:
        from agno.db.sqlite import SqliteDb

        store = SqliteDb(db_file=DATABASE)
    agent = Agent(model=model, tools=[page], db=store, telemetry=False)

    async def ask(prompt):
        events = agent.arun(prompt, stream=True, session_id=prompt)
        return "".join([event.content async for event in events if event.content])

    return ask


run_agents(prepare)
