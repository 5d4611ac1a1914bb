"""A bare agent loop on httpx, with no validation, retries or storage."""

import json
import ssl

import httpx
from work import job, page, run_agents

NUMBER = {"type": "object", "properties": {"number": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "page", "parameters": NUMBER}}
BODY = json.dumps({"model": "model", "stream": True, "tools": [TOOL]})[:-1] + ', "messages": ['


async def reply(client, messages):
    texts, calls = [], []
    body = f"{BODY}{','.join(messages)}]}}"
    async with client.stream("POST", f"{job.url}/chat/completions", content=body) as response:
        async for line in response.aiter_lines():
            for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                texts.append(choice["delta"].get("content") or "")
                calls += choice["delta"].get("tool_calls", ())
    return "".join(texts), calls


async def prepare():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    async def ask(prompt):
        messages = [json.dumps({"role": "user", "content": prompt})]
        # A client for each agent: one shared pool is quadratic.
        async with httpx.AsyncClient(verify=tls, trust_env=False, timeout=60) as client:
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
