import hashlib
import hmac
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import httpx
import pytest
from support.project import wait_until

DOUBLE = """
    @program
    async def main(n: int, times: int = 1, event: str = "") -> list[int | str]:
        return [n * times, event]
"""


@pytest.fixture
def client():
    with httpx.Client(trust_env=False, timeout=60) as client:
        yield client


def add(project, name, *words):
    hook = project.onyx("webhook", "add", name, "main", "--json", *words).json
    return hook["address"], hook["token"], {"authorization": f"Bearer {hook['token']}"}


def result(client, reply, auth):
    url = reply.url.join(reply.json()["url"])
    wait_until(lambda: client.get(url, headers=auth).json()["status"] == "completed")
    return client.get(url, headers=auth).json()["result"]


@pytest.mark.usefixtures("both_stores")
def test_a_post_starts_one_run_whose_result_can_be_fetched(project, serve, client):
    project.write("main", DOUBLE)
    page = serve().page
    address, _, auth = add(project, "double", "times=2")
    keyed = auth | {"idempotency-key": "a"}
    with ThreadPoolExecutor() as pool:
        replies = list(
            pool.map(lambda _: client.post(address, json={"n": 4, "times": 9}, headers=keyed), "ab")
        )
    replies.append(client.post(address, json={"n": 5}, headers=keyed))
    assert sorted(reply.status_code for reply in replies) == [200, 200, 202]
    assert len({reply.json()["run"] for reply in replies}) == 1
    assert result(client, replies[0], auth) == [8, ""]

    for options, status, message in [
        ({"json": {"n": 1}}, 401, "token"),
        ({"json": {"n": "x"}, "headers": auth}, 422, "n: "),
        ({"json": {"n": 1, "m": 1}, "headers": auth}, 422, "m"),
        ({"content": b"[1]", "headers": auth}, 400, "JSON object"),
        ({"content": b" " * 5_000_001, "headers": auth}, 413, "limit"),
    ]:
        reply = client.post(address, **options)
        assert (reply.status_code, message in reply.json()["error"]) == (status, True), reply.text
    assert len(project.onyx("runs", "--json").json) == 1

    other, _, other_auth = add(project, "other")
    assert client.get(f"{other}/runs/{replies[0].json()['run']}", headers=other_auth).status_code == 404
    assert client.get(page).status_code == 200
    assert client.get(page.partition("?")[0] + "api/runs").status_code == 403
    project.onyx("webhook", "remove", "double")
    assert client.post(address, json={"n": 1}, headers=auth).status_code == 404


def test_a_payload_parameter_gets_all_that_any_sender_posts(project, serve, client):
    source = """
        @program
        async def main(payload: dict, n: int = 0, event: str = "") -> list:
            return [payload, n, event]
    """
    project.write("main", source)
    serve()
    address, _, auth = add(project, "shop")
    body = {"n": 3, "event": "paid", "customer": {"id": 7}, "payload": "inner"}
    reply = client.post(address, json=body, headers=auth)
    assert reply.status_code == 202, reply.text
    assert result(client, reply, auth) == [body, 3, "paid"]
    assert client.post(address, json={"n": "x"}, headers=auth).status_code == 422


def test_deliveries_from_github(project, serve, client):
    project.write("main", DOUBLE)
    serve()
    address, token, auth = add(project, "github", "--rate", 4, "--allow-env", "TOKEN")

    def deliver(id, body, event="issues", secret=token, kind="application/json"):
        signature = "sha256=" + hmac.new(secret.encode(), body.encode(), hashlib.sha256).hexdigest()
        headers = {"x-github-delivery": id, "x-github-event": event, "x-hub-signature-256": signature}
        return client.post(address, content=body, headers=headers | {"content-type": kind})

    body = json.dumps({"n": 3, "sender": {"login": "a"}})
    assert deliver("0", "{}", "ping").json()["run"] is None
    assert deliver("1", body, secret="wrong").status_code == 401
    first = deliver("1", urlencode({"payload": body}), kind="application/x-www-form-urlencoded")
    assert result(client, first, auth) == [3, "issues"]
    assert deliver("1", body).json()["run"] == first.json()["run"]

    project.write("main", DOUBLE.replace("n * times", "-n"))
    assert deliver("2", body).status_code == 503
    assert "onyx webhook approve github" in project.onyx("webhook", "list").out
    project.onyx("webhook", "approve", "github", "--yes")
    assert result(client, deliver("2", body), auth) == [-3, "issues"]
    limited = deliver("3", body)
    assert limited.status_code == 429 and int(limited.headers["retry-after"]) > 0
