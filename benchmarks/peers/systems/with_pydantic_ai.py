from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from work import openai_client, page, run_agents


async def prepare():
    model = OpenAIChatModel("model", provider=OpenAIProvider(openai_client=openai_client()))
    agent = Agent(model, tools=[page])

    async def ask(prompt):
        async with agent.run_stream(prompt, usage_limits=UsageLimits(request_limit=None)) as reply:
            return "".join([text async for text in reply.stream_text(delta=True)])

    return ask


run_agents(prepare)
