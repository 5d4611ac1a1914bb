from agno.agent import Agent
from agno.models.openai import OpenAIChat
from work import DATABASE, job, openai_client, page, page_text, run_agents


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


async def prepare_blocking():
    """For one agent at a time, which costs it a little less this way."""

    def page(number: int) -> str:
        """Read a page."""
        return page_text(number)

    agent = Agent(
        model=OpenAIChat(id="model", base_url=job.url, api_key="unused"), tools=[page], telemetry=False
    )

    async def ask(prompt):
        return "".join(event.content or "" for event in agent.run(prompt, stream=True, session_id=prompt))

    return ask


run_agents(prepare_blocking if "blocking" in job.options else prepare)
