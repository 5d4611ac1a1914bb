from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    Runner,
    SQLiteSession,
    function_tool,
    set_tracing_disabled,
)
from work import DATABASE, MOST_STEPS, job, openai_client, page, run_agents


async def prepare():
    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("model", openai_client())
    agent = Agent("agent", model=model, tools=[function_tool(page)])

    async def ask(prompt):
        session = SQLiteSession(prompt, DATABASE) if "store" in job.options else None
        events = Runner.run_streamed(agent, prompt, max_turns=MOST_STEPS, session=session).stream_events()
        raw = (event.data async for event in events if event.type == "raw_response_event")
        return "".join([data.delta async for data in raw if data.type == "response.output_text.delta"])

    return ask


run_agents(prepare)
