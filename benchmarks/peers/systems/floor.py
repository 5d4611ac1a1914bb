"""A bare agent loop on aiohttp, with no validation, retries or storage."""

import json

import aiohttp
from work import job, page, run_agents

NUMBER = {"type": "object", "properties": {"number": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "page", "parameters": NUMBER}}
BODY = json.dumps({"model": "model", "stream": True, "tools": [TOOL]})[:-1] + ', "messages": ['


async def reply(client, messages):
    texts, calls, rest = [], [], b""
    async with client.post(f"{job.url}/chat/completions", data=f"{BODY}{','.join(messages)}]}}") as response:
        async for chunk in response.content.iter_any():
            *events, rest = (rest + chunk).split(b"\n\n")
            for event in events:
                for choice in json.loads(event[6:])["choices"] if event.startswith(b"data: {") else ():
                    texts.append(choice["delta"].get("content") or "")
                    calls += choice["delta"].get("tool_calls", ())
    return "".join(texts), calls


async def prepare():
    client = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def ask(prompt):
        messages = [json.dumps({"role": "user", "content": prompt})]
        while True:
            text, pieces = await reply(client, messages)
            if not pieces:
                return text
            call = pieces[0]
            call["function"]["arguments"] = "".join(piece["function"]["arguments"] for piece in pieces)
            result = await page(**json.loads(call["function"]["arguments"]))
            messages.append(json.dumps({"role": "assistant", "tool_calls": [call]}))
            messages.append(json.dumps({"role": "tool", "tool_call_id": call["id"], "content": result}))

    return ask


run_agents(prepare)
