"""The store itself: lost connections, leases, wrong addresses, and copying from SQLite."""

import os
import shutil
import signal
from contextlib import closing

import pytest
from support.cluster import Relay
from support.postgres import PASSWORD, use_store
from support.project import wait_until

from onyx_vm.cluster import jobs
from onyx_vm.model.records import Launch, Signal
from onyx_vm.store import StoreError, open_store
from onyx_vm.store.runs import create_run, get_run
from onyx_vm.store.signals import open_signals, send_signal
from onyx_vm.store.state import Namespace


@pytest.fixture
def direct(postgres, database):
    with closing(open_store(postgres.address(database))) as store:
        yield store


@pytest.fixture
def relay(postgres):
    with closing(Relay(postgres.port)) as relay:
        yield relay


@pytest.fixture
def relayed(postgres, database, relay):
    with closing(open_store(postgres.address(database, relay.port) + "?sslmode=disable")) as store:
        yield store


@pytest.mark.parametrize("delivered", [False, True])
def test_a_write_lands_once_wherever_the_connection_is_lost(direct, relay, relayed, delivered):
    namespace = Namespace.open(relayed, "project", "board")
    for send in range(1, 50):
        relay.lose(send, delivered)
        with relayed.transaction():
            assert namespace.write(send - 1, b"[]", "run", "step", "source")
            relayed.insert_many("INSERT INTO signals (run, data) VALUES (?, ?)", [(1, b"a"), (1, b"b")])
        number = send_signal(relayed, 2, Signal("notify", value=send))
        assert open_signals(direct, 2)[send - 1 :] == [(number, Signal("notify", value=send))]
        assert direct.query("SELECT count(*) FROM signals WHERE run = 1") == [(2 * send,)]
        assert direct.query("SELECT count(*) FROM state") == [(send,)]
        if relay.left > 0:
            break
    assert 7 <= send < 49, "the connection was lost at each statement, and at both commits"


def test_a_write_that_was_overtaken_during_the_loss_is_refused_whole(direct, relay, relayed):
    ours, theirs = (Namespace.open(store, "project", "board") for store in (relayed, direct))
    relay.meanwhile = lambda: theirs.write(0, b"[]", "other", "", "")
    with pytest.raises(StoreError, match="was not made"), relayed.transaction():
        assert ours.write(0, b"[]", "ours", "", "")
        relay.lose(1, delivered=False)
        send_signal(relayed, 1, Signal("cancel"))
    assert [write.run for write in ours.history()] == ["other"]
    assert open_signals(direct, 1) == []


def test_a_lease_has_one_holder_and_fences_the_last(direct, relayed):
    with direct.transaction():
        run = create_run(direct, "one", "main", "project", Launch("/", "main")).number
    assert not relayed.claim(run) and not direct.claim(run)
    assert get_run(relayed, "one").status == "running"
    direct._heartbeat.stop()
    wait_until(lambda: get_run(relayed, "one").status == "interrupted")
    assert relayed.claim(run)
    with pytest.raises(StoreError, match="taken this run over"):
        direct.fence(run)
    direct.release(run)
    relayed.fence(run)
    assert direct.is_claimed(run)


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        (lambda address: address.replace(PASSWORD, "hunter-two"), "password authentication failed"),
        (lambda address: address + "x", "does not exist"),
        (lambda address: address.replace(PASSWORD, "hunter@two"), "%40"),
        (lambda address: address.replace(PASSWORD, "hunter/two"), "%2F"),
        (lambda address: address.replace(PASSWORD, "hunter%two"), "%25"),
        (lambda address: "postgresql://onyx:hunter", "is not an address"),
        (lambda address: address.replace("postgresql", "mysql"), "must start with postgresql://"),
    ],
)
def test_a_wrong_address_is_explained_without_the_password(postgres, database, wrong, said):
    with pytest.raises(StoreError, match=said) as caught:
        open_store(wrong(postgres.address(database)))
    assert not any(secret in str(caught.value) for secret in (PASSWORD, "hunter", "two"))


def test_a_newer_store_is_left_alone(direct, postgres, database):
    direct.query("UPDATE meta SET version = version + 1")
    with pytest.raises(StoreError, match="newer Onyx"):
        open_store(postgres.address(database))


COUNTING = """
    class Count(BaseModel):
        seen: list[str] = []

    @program
    async def main() -> list[str]:
        count = state("count", Count)
        await files.append("effects", "once\\n")
        await count.update(lambda value: value.seen.append("asked"))
        await checkpoint("enough to be packed " * 300)
        word = await ask("Which word?")
        await count.update(lambda value: value.seen.append(word))
        return (await count.get()).seen
"""


def test_copy_moves_runs_state_and_waiting_answers_whole(project, home, postgres, database, direct):
    with direct.transaction():
        create_run(direct, "theirs", "main", "elsewhere", Launch("/", "main"))
    Namespace.open(direct, "elsewhere", "count")
    assert project.run(COUNTING, "--id", "mine").code == 3
    project.onyx("answer", "mine", "moved")
    assert "needs a Postgres store" in project.onyx("store", "copy").err
    before = project.rows("mine")

    use_store(home, postgres.address(database))
    assert project.onyx("store", "copy", "--json").json == {
        "runs": 1,
        "journal": len(before),
        "namespaces": 1,
        "state": 1,
    }
    assert project.rows("mine") == before
    again = project.onyx("store", "copy")
    assert again.code == 2 and "Nothing was copied" in again.err and "'mine'" in again.err
    assert project.onyx("resume", "mine", "--json").result == ["asked", "moved"]
    assert (project.path / "effects").read_text() == "once\n"
    assert project.onyx("state", "get", "count").json == {"seen": ["asked", "moved"]}
    assert "completed" in project.onyx("trace", "mine").out
    assert [run["run"] for run in project.onyx("runs", "prune", "--older-than", "0s", "--json").json] == [
        "mine"
    ]


def test_another_machines_folder_of_the_same_path_is_refused(project, home, postgres, database, tmp_path):
    use_store(home, postgres.address(database))
    project.write("main", COUNTING)
    shutil.copytree(project.path, tmp_path / "other")
    assert project.run(COUNTING).code == 3
    os.rename(project.path, tmp_path / "first")
    os.rename(tmp_path / "other", project.path)
    for command in ("resume", "retry"):
        done = project.onyx(command, "last")
        assert done.code == 2 and "does not have that folder" in done.err


def test_ctrl_c_ends_the_wait_for_a_store_that_is_gone(project, home, postgres, database):
    use_store(home, postgres.address(database))
    project.write("main", "\n@program\nasync def main() -> None:\n    await sleep(600)\n")
    owner = project.start("run", "main")
    project.wait_for("sleep")
    postgres.stop()
    try:
        assert any("Work is paused" in line for line in owner.stderr)
        assert "Connection refused" in project.onyx("runs").err
        owner.send_signal(signal.SIGINT)
        done = project.finish(owner)
    finally:
        postgres.start()
    assert done.code == 3 and "onyx resume" in done.err and PASSWORD not in done.err


@pytest.mark.parametrize("delivered", [False, True])
def test_a_job_commits_with_its_transaction_wherever_the_connection_is_lost(
    direct, relay, relayed, delivered
):
    queues = "SELECT queue_name FROM procrastinate_jobs"
    with pytest.raises(ZeroDivisionError), relayed.transaction():
        jobs.defer(relayed, jobs.RUN, "one", "undone", urgent=False)
        raise ZeroDivisionError
    assert direct.query(queues) == []
    for send in range(1, 50):
        relay.lose(send, delivered)
        with relayed.transaction():
            jobs.withdraw(relayed, jobs.RUN, "one")
            jobs.defer(relayed, jobs.RUN, "one", f"p{send}", at=1e18, urgent=False)
            jobs.defer(relayed, jobs.RUN, "one", "second", urgent=False)
        assert direct.query(queues) == [(f"runs:p{send}",)]
        if relay.left > 0:
            break
    assert 7 <= send < 49
