import re
import sys

import pytest
from support.repositories import clean, repository
from support.sandbox import git
from support.stops import run_with_stops

from onyx_vm import AgentFailed
from onyx_vm.testing import in_turn, run_program, shell, takes, write
from stdlib_programs.failures import named_failures

ODD_TITLE = "--force $(touch owned) `touch owned`"


def tasks(*titles):
    return [{"title": title, "details": "Do it."} for title in titles]


def title_of(agent):
    return re.search(r"<your_task>\n(.*)", agent.prompt)[1]


def add_or_resolve(agent):
    return shell(
        "sed -i '/^[<=>]/d' list" if "conflicts_to_resolve" in agent.prompt else "echo second >> list"
    )


def test_workers_drain_the_board_redo_a_conflict_and_survive_stops(tmp_path):
    moves = {
        "first": [takes(1), shell("echo first >> list"), "ok"],
        "second": [takes(2), add_or_resolve, "ok"],
        ODD_TITLE: [write("odd", "x"), "ok"],
    }
    agents = {
        "lead": in_turn(["the list", "the rest"], []),
        "planner": in_turn(tasks("first", "second"), tasks(ODD_TITLE)),
        "worker": lambda agent: moves[title_of(agent)],
    }
    at = lambda row: row.kind == "began" and row.step.endswith(("worktree-merge", "worktree-create#2"))  # noqa: E731
    folder = repository(tmp_path, {"list": "start\n"})
    ran = run_with_stops("swarm", {"objective": "Lists.", "workers": 2}, at, agents=agents, workspace=folder)
    assert ran.result["complete"] and [task["status"] for task in ran.result["tasks"]] == ["merged"] * 3
    assert ran.read("list") == "start\nfirst\nsecond\n" and ran.read("odd") == "x" and clean(folder)
    assert sorted(map(title_of, ran.agents("worker"))) == [ODD_TITLE, "first", "second", "second"]
    assert len({agent.cwd for agent in ran.agents("worker")}) == 3
    assert ODD_TITLE in git(folder, "log", "--format=%s") and not list(folder.rglob("owned"))
    assert ran.result["tasks"][1]["kept_on"] == [] and len(git(folder, "log", "--oneline").splitlines()) == 4


def test_work_that_fails_is_kept_out_of_the_branch_and_is_not_success(tmp_path):
    moves = {"breaks": [write("broken", "x"), "ok"], "gives up": AgentFailed("too hard")}
    agents = {
        "lead": ["one", "two"],
        "planner": in_turn(tasks("breaks", "gives up"), AgentFailed("lost")),
        "worker": lambda agent: moves[title_of(agent)],
    }
    folder = repository(tmp_path, {"a": "a"})
    given = {"objective": "Mend it.", "check": "! test -f broken", "max_rounds": 1}
    ran = run_program("swarm", given, agents=agents, workspace=folder)
    assert not ran.result["complete"] and ran.result["remaining"] == ["one", "two"]
    by_title = {task["title"]: task for task in ran.result["tasks"]}
    assert {task["status"] for task in by_title.values()} == {"failed"} and len(by_title) == 3
    assert git(folder, "show", f"{by_title['breaks']['kept_on'][0]}:broken") == "x"
    assert git(folder, "log", "--format=%s") == "first" and "too hard" in ran.prompts("lead")[1]


def test_a_failing_check_overrules_the_lead_and_a_changed_checkout_is_refused(tmp_path):
    agents = {"lead": [], "planner": tasks("mend"), "worker": [write("mended", "x"), "ok"]}
    folder = repository(tmp_path, {"a": "a"})
    ran = run_program(
        "swarm", {"objective": "Mend.", "check": "test -f mended"}, agents=agents, workspace=folder
    )
    assert ran.result["complete"] and ran.result["rounds"] == 1
    (folder / "a").write_text("mine")
    assert (
        "Commit or stash"
        in run_program("swarm", {"objective": "x"}, agents={}, workspace=folder).error.message
    )


def one_round(folder, files, check, moves, **options):
    agents = {"lead": in_turn(["all"], []), "planner": tasks(*moves)}
    agents["worker"] = lambda agent: moves[title_of(agent)]
    given = {"objective": "Mend.", "check": check, "max_rounds": 1}
    return run_program("swarm", given, agents=agents, workspace=repository(folder, files), **options)


def statuses(ran):
    return {task["title"]: task["status"] for task in ran.result["tasks"]}


def test_on_a_failing_branch_only_tasks_that_add_no_failure_merge(tmp_path):
    tests = "import unittest\nclass T(unittest.TestCase):\n" + "".join(
        f"    def test_{name}(self): self.assertEqual(open('{name}').read(), 'ok')\n" for name in "abc"
    )
    moves = {"mends": [write("a", "ok"), "ok"], "trades": [write("b", "ok"), write("c", "no"), "ok"]}
    files = {"test_it.py": tests, "a": "", "b": "", "c": "ok"}
    ran = one_round(tmp_path, files, f"{sys.executable} -m unittest", moves)
    assert statuses(ran) == {"mends": "merged", "trades": "failed"} and ran.read("c") == "ok"
    assert "adds these failures:\n- test_c" in ran.prompts("worker")[-1]
    assert git(tmp_path, "diff", "--name-only", "HEAD~") == "a", "what the check left is not merged"
    assert "c (in the worktree trades)" in ran.outcome.first_files and "c" not in ran.outcome.first_files
    summary = ran.outcome.run_summary
    assert summary.fell_short and summary.details[1].startswith("trades: failed. Its work is on onyx/trades.")


@pytest.mark.parametrize(("second", "status"), [("b", "merged"), ("broken", "failed")])
def test_where_failures_have_no_names_tasks_merge_only_if_they_pass_together(tmp_path, second, status):
    moves = {name: [write(name, "x"), "ok"] for name in ("a", second)}
    ran = one_round(tmp_path, {"readme": ""}, "test -f a -a -f b -a ! -f broken", moves)
    assert set(statuses(ran).values()) == {status} and (tmp_path / "a").exists() == (status == "merged")
    assert all(bool(task["kept_on"]) == (status == "failed") for task in ran.result["tasks"])


def test_tasks_that_pass_apart_and_fail_together_do_not_both_merge(tmp_path):
    def second(agent):
        return shell("ls b && mv b c" if "second_try" in agent.prompt else "touch b")

    moves = {"a": [write("a", "x"), "ok"], "b": [takes(1), second, "ok"], "idle": "Nothing to do."}
    ran = one_round(tmp_path, {"readme": ""}, "! test -f a -a -f b", moves)
    assert statuses(ran) == {"a": "merged", "b": "merged", "idle": "unchanged"}
    assert git(tmp_path, "ls-files").split() == ["a", "c", "readme"]


def test_a_task_is_judged_by_what_it_commits_and_ignored_work_is_not_thrown_away(tmp_path):
    moves = {
        "needs": [shell("mkdir -p lib; touch lib/helper uses"), "ok"],
        "only": [shell("mkdir lib; touch lib/all"), "ok"],
    }
    ran = one_round(tmp_path, {".gitignore": "lib/"}, "test ! -f uses -o -f lib/helper", moves)
    assert statuses(ran) == {"needs": "failed", "only": "unchanged"} and not (tmp_path / "uses").exists()
    assert "(lib/all), so it is kept" in ran.printed


@pytest.mark.parametrize("check", ["test -f untracked", "no-such-command"])
def test_a_check_that_cannot_work_in_a_worktree_costs_nothing(tmp_path, check):
    ran = run_program(
        "swarm",
        {"objective": "x", "check": check},
        agents={},
        files={"untracked": ""},
        workspace=repository(tmp_path, {"a": ""}),
    )
    assert "empty worktree" in ran.error.message and not ran.agents()


def test_a_spent_budget_still_lists_the_tasks(tmp_path):
    ran = one_round(tmp_path, {"readme": ""}, None, {"a": [write("a", "x"), "ok"]}, cost=1, budget=4)
    assert ran.error.type == "BudgetExceeded" and "- a: merged." in ran.error.message


@pytest.mark.parametrize(
    ("command", "output", "names"),
    [
        (
            "pytest",
            "FAILED t.py::test_a[x y] - assert 1\nERROR t.py::test_b\n",
            ["t.py::test_a[x y]", "t.py::test_b"],
        ),
        (
            "cd app && npm test",
            "FAIL a.test.ts (5.2 s)\n  ● ms works\n",
            ["a.test.ts", "ms works"],
        ),
        ("go test ./...", "--- FAIL: TestA (0.00s)\nFAIL\nFAIL\tx/a\t0.002s\n", ["TestA", "x/a"]),
        ("node --test", "not ok 3 - adds\n✖ adds (1.2ms)\n", ["adds"]),
        ("mypy .", "a.py:3: error: Wrong  [x]\n", ["a.py: error: Wrong  [x]"]),
        ("pytest -x", "FAILED t.py::test_a\n", []),
        ("pytest && mypy", "FAILED t.py::test_a\n", []),
        ("pytest", "ERROR t.py\n!!! Interrupted: 1 error during collection !!!\n", []),
        ("./check", "something is wrong\n", []),
    ],
)
def test_failures_are_named_only_where_the_list_is_whole(command, output, names):
    assert list(named_failures(command, output) or ()) == names
