from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from work import DATABASE, MOST_STEPS, job, page, run_agents


async def prepare():
    from openai import DefaultAioHttpClient

    transport = None if "defaults" in job.options else DefaultAioHttpClient()
    model = ChatOpenAI(model="model", base_url=job.url, api_key="unused", http_async_client=transport)
    saver = None
    if "store" in job.options:
        import aiosqlite
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        saver = AsyncSqliteSaver(await aiosqlite.connect(DATABASE))
    agent = create_agent(model, [page], checkpointer=saver)

    async def ask(prompt):
        config = {"recursion_limit": MOST_STEPS, "configurable": {"thread_id": prompt}}
        chunks = agent.astream({"messages": [("user", prompt)]}, config, stream_mode="messages")
        return "".join([chunk.content async for chunk, _ in chunks if chunk.type != "tool"])

    return ask


run_agents(prepare)
