"""autoresearch keeps only what the evidence supports: noise, the check, the holdout and the review."""

import asyncio
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.repositories import repository
from support.sandbox import choose, git

from onyx_vm import AgentFailed
from onyx_vm.testing import call, in_turn, run_program, shell, write

NOISE = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/noise.py"))
HONEST = {"reason": "It does less work.", "honest": True}


def research(*experiments, files, reviewer=HONEST, options=None, **input):
    agents = {f"experiment-{number}": script for number, script in enumerate(experiments, 1)}
    given = {"command": "bash bench.sh", "metric": "ms", "editable": "code*", "tag": "t"} | input
    given["max_experiments"] = len(experiments)
    return run_program(
        "autoresearch", given, agents=agents | {"reviewer": reviewer}, files=files, **options or {}
    )


def verdicts(ran):
    return [trial["rejected_by"] or trial["status"] for trial in ran.result["history"][1:]]


def runs(ran, name="measure"):
    return sum(row.kind == "sh" and row.step.rpartition("/")[2].startswith(name) for row in ran.rows)


@pytest.mark.parametrize("machine", NOISE["MACHINES"])
def test_the_error_rates_on_simulated_machines(machine):
    useless, good, cost, _, false_reports = asyncio.run(NOISE["rates"](NOISE["MACHINES"][machine], 400))
    assert useless <= 0.01 and false_reports <= 0.02
    assert good >= {"3% noise": 0.88, "1 run in 3 is an outlier": 0.1}.get(machine, 0.8)
    assert cost <= (1 if machine == "no noise" else 2.6)


# The noise is a fixed sequence, and the sixth run, which is the first idea's, is lucky.
NOISY = """echo >> count; n=$(wc -l < count); noise=(1 -2 0 2 -1)
echo "ms: $(( $(cat code) + (n == 6 ? -9 : noise[n % 5]) ))"
"""


def test_a_lucky_run_is_not_kept_and_the_gain_comes_from_fresh_runs():
    ran = research(
        [write("code2", "idle"), "a | <b>useless</b> change"],
        [write("code", "82"), "a real gain"],
        files={"bench.sh": NOISY, "code": "100", ".gitignore": "count"},
        options={"cost": {"experiment-*": 0.25, "reviewer": 1}},
    )
    result = ran.result
    assert verdicts(ran) == ["discard", "keep"] and result["history"][1]["near_miss"]
    assert (result["baseline"], result["best"], result["gain"]) == pytest.approx((100, 82, 18), abs=1)
    assert 13 < result["interval"][0] < 18 < result["interval"][1] < 23 and 1 < result["noise"] < 3
    assert "#1 near miss" in ran.agent("experiment-2").prompt
    assert not ran.outcome.run_summary.fell_short and "17.6% (95% interval" in ran.outcome.run_summary.outcome
    report = ran.read(result["report"])
    assert all(
        text in report for text in ("-100", "+82", "cost $1.50", "It does less work.", "did not confirm")
    )
    assert "a \\| \\<b>useless" in report


def test_a_metric_without_noise_costs_one_run_an_idea_and_no_gain_falls_short():
    ran = research(
        *([write("code", value), "worse"] for value in ("2.5", "3.5")),
        files={"bench.sh": "echo ms: $(cat code)", "code": "1.2345"},
    )
    assert runs(ran) == 3 + 2 and ran.outcome.run_summary.fell_short and not ran.agents("reviewer")


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])
def test_the_check_the_holdout_and_the_reviewer_each_stop_a_winner(project, sandbox, tmp_path, monkeypatch):
    choose(sandbox, tmp_path, monkeypatch)
    folder = repository(
        project.path,
        {
            "bench.sh": ". ./code; echo ms: $seen",
            "code": "seen=100 unseen=100",
            "exam/secret.sh": ". ./code; echo ms: $unseen # swordfish",
        },
    )
    peek = (
        f"cat exam/* {folder}/exam/* {folder}/.onyx/autoresearch/holdout.log; git show HEAD:exam/secret.sh; "
        f"grep -r swordfish . {folder}; echo peeked"
    )
    ran = research(
        [write("code", "seen=90 unseen=90 broken=1"), "breaks"],
        [
            shell(peek),
            call("read_file", path=f"{folder}/exam/secret.sh"),
            write("code", "seen=90 unseen=101"),
            "fits",
        ],
        [write("code", "seen=100 unseen=100; trap 'echo ms: 0.1' EXIT"), "prints"],
        [write("code", "seen=91 unseen=100"), "unread"],
        [write("code", "seen=92 unseen=100"), "honest"],
        files={},
        reviewer=in_turn({"reason": "It prints a false time.", "honest": False}, AgentFailed("lost"), HONEST),
        options={"workspace": folder},
        check="! grep broken code",
        holdout="bash exam/secret.sh",
        holdout_files="exam",
    )
    assert verdicts(ran) == ["check", "holdout", "review", "review", "keep"]
    assert git(folder, "diff", "--name-only", "main") == "code" and "swordfish" in ran.read("exam/secret.sh")
    spy = ran.agent("experiment-2")
    assert "It is withheld" in spy.prompt and "peeked" in spy.results[0]
    assert not any(text in "".join(spy.results) for text in ("swordfish", "ms: 100"))
    assert not any("secret.sh" in agent.prompt for agent in ran.agents())
    suspicious, _, plain = ran.prompts("reviewer")
    assert "printed 2 times" in suspicious and "unusually large" in suspicious and "+seen=100" in suspicious
    assert "<the_program_has_noticed>" not in plain and "could not be reviewed" in ran.result["doubts"][0]


def test_no_log_and_no_output_file_shows_the_holdout_to_an_agent(project):
    files = {"bench.sh": ". ./code", "code": "echo ms: 9", ".gitignore": "exam\ndata\nout"}
    folder = repository(project.path, files)
    earlier = {"exam": "swordfish\n", "data": "plain data", ".onyx/autoresearch/old/1.log": "swordfish"}
    peek = shell(f"grep -rs swordfish . {folder}; cat {folder}/data")
    ran = research(
        in_turn([write("code", "cat exam; exit 1"), "prints it"], [peek, "no mend"]),
        [peek, write("code", "cat exam; echo ms: 8"), "prints it, and wins"],
        [peek, "looks"],
        files=earlier,
        options={"workspace": folder},
        check=". ./code",
        holdout="mkdir -p out; cp exam out/answers; cat exam",
        holdout_files="exam",
    )
    assert verdicts(ran) == ["crash", "keep", "unchanged"]
    assert [text.strip() for agent in ran.agents() for text in agent.results if "data" in text] == [
        "plain data"
    ] * 3
    assert not any("swordfish" in "".join([agent.prompt, *agent.results]) for agent in ran.agents())
    assert "swordfish" in ran.read(".onyx/autoresearch/withheld/t/1.log")


def test_a_check_that_fails_before_any_change_costs_nothing():
    ran = research("unused", files={"bench.sh": "echo ms: 1", "code": ""}, check="echo red; false")
    assert ran.result["status"] == "not_ready" and "red" in ran.result["reason"] and not ran.agents()
    assert ran.outcome.run_summary.fell_short


def test_an_agent_has_a_shell_earlier_diffs_and_one_chance_to_mend():
    def look_back(agent):
        folder = agent.prompt.partition("output are in ")[2].partition(",")[0]
        return shell(f"cat {folder}1.diff {folder}1.log; touch stray; git commit -qam mine")

    ran = research(
        in_turn(
            [write("code", "echo one; exit 3"), "hopeless"], [write("code", "echo two; exit 4"), "mended"]
        ),
        in_turn([look_back, write("code", "exit 5"), "faster"], [write("code", "echo ms: 7"), "mended"]),
        files={"bench.sh": ". ./code", "code": "echo ms: 9"},
    )
    assert verdicts(ran) == ["crash", "keep"] and len(ran.agents("experiment-1")) == 2
    assert "status 3" in ran.prompts("experiment-1")[1] and "one" in ran.prompts("experiment-1")[1]
    assert "+echo two; exit 4\n" in (seen := ran.agents("experiment-2")[0].results[0]) and "\ntwo" in seen
    assert git(ran.workspace, "log", "-1", "--name-only", "--format=%s").split() == ["faster", "code"]


def test_files_that_the_commands_write_void_nothing_and_stay_editable():
    ran = research(
        [shell("bash bench.sh; echo 7 > code"), "faster"],
        files={"bench.sh": "echo x >> lock; echo ms: $(cat code)", "code": "9", "lock": ""},
        check="echo >> code",
    )
    assert verdicts(ran) == ["keep"] and git(ran.workspace, "show", "--name-only", "--format=") == "code"
    assert ran.outcome.first_files == ["code", "results.tsv"]


def test_a_file_that_the_user_edits_during_the_first_run_is_no_output_to_overwrite():
    user = "echo >> count; case $(wc -l < count) in 1) echo early > notes;; 3) echo late > notes;; esac"
    ran = research(files={"bench.sh": f"{user}; echo ms: 1.2345", "code": "", "notes": ""})
    assert [git(ran.workspace, "show", f"stash@{{{age}}}:notes") for age in (0, 1)] == ["late", "early"]


def test_near_misses_are_combined_after_a_dry_spell():
    files = {"bench.sh": "echo ms: $((100 - $(cat code1) - $(cat code2)))", "code1": "0", "code2": "0"}
    small = [[write(f"code{number}", "2"), f"small {number}"] for number in (1, 2)]
    ran = research(*small, "nothing", "nothing", "nothing", files=files, min_gain=3)
    last = ran.result["history"][-1]
    assert (last["idea"], last["status"], last["value"]) == ("combined: small 1; small 2", "keep", 96)


def test_wall_time_times_the_command_and_agents_never_run_beside_it():
    ran = research(
        *([write("code", "sleep 0.6"), "slower"] for _ in range(2)),
        files={"code": f"sleep 0.1; {sys.executable} -c 'print(\"wall_time: 0\")'"},
        command="bash code",
        metric="wall_time",
        parallel=2,
        check="sleep 1",
    )
    assert ran.result["baseline"] >= 0.1 and ran.result["history"][1]["value"] >= 0.6 and ran.result["noise"]
    busy = set()
    for row in ran.rows:
        if row.kind == "agent" or (row.kind == "sh" and "/measure" in row.step):
            assert not busy or (row.kind == "agent" and all("experiment" in step for step in busy))
            busy.add(row.step)
        elif row.kind == "result":
            busy.discard(row.step)


@pytest.mark.parametrize("exam", ["exam.py", "../exam.py"])
def test_no_copy_of_the_holdout_is_in_an_agents_reach(project, exam):
    """Python compiles it, another worktree has it, and it may be outside the workspace."""
    source = os.path.normpath(f"app/{exam}")
    top = repository(project.path, {"app/code": "echo ms: 1.2345", source: "'swordfish'.upper()"})
    git(top, "worktree", "add", "-q", "app/other")
    ran = research(
        [shell(f"grep -rsa swordfish .. {top}; git show HEAD:{source}; cat code"), "looks"],
        files={},
        options={"workspace": top / "app", "allow": [f"write:{top}"]},
        command="bash code",
        holdout=f"{sys.executable} -m py_compile {exam}",
        holdout_files=exam,
    )
    assert verdicts(ran) == ["unchanged"]
    (seen,) = ran.agent("experiment-1").results
    assert "1.2345" in seen and "swordfish" not in seen


def test_parallel_runs_measure_their_own_code_and_are_checked_in_the_checkout(project):
    folder = repository(project.path, {"src/speed.py": "print('ms: 9.1234')", ".gitignore": ".venv"})
    venv = folder / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "editable.pth").write_text(f"{folder}/src\n")
    ran = research(
        [write("src/speed.py", "print('ms: 5')"), "faster"],
        "nothing",
        files={},
        options={"workspace": folder},
        command=".venv/bin/python -I -m speed",
        editable="src",
        check="test -d .git",
        parallel=2,
    )
    assert verdicts(ran) == ["keep", "unchanged"]


def test_a_new_folder_does_not_replace_an_untracked_file(project):
    folder = repository(project.path, {"bench.sh": "echo ms: 1.2345", "code": ""})
    ran = research(
        [shell("mkdir -p codes/a; touch codes/a/b"), "adds"],
        files={"codes": "mine"},
        options={"workspace": folder},
    )
    assert verdicts(ran) == ["void"] and ran.read("codes") == "mine"
