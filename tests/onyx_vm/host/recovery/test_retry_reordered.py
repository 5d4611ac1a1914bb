"""A step must not see the old output of one that now comes after it, and a skipped step's is not lost."""

import pytest

pytestmark = pytest.mark.usefixtures("in_process")

WRITE, LOOK = 'await files.write("a", "work")', 'seen = (await sh("cat a || :")).stdout'


def source(*lines):
    return "\n@program\nasync def main() -> str:\n" + "".join(
        f"    {line}\n" for line in (*lines, "return seen")
    )


def retry(project, *words):
    return project.onyx("retry", "last", "--json", *words)


def test_a_new_command_at_the_top_takes_an_old_ones_name_but_not_its_files(project):
    project.run(source(WRITE, 'await sh("cp a b")', 'seen = ""'))
    project.write("main", source(LOOK, WRITE, 'await sh("cp a b")'))
    assert retry(project).result == "" and (project.path / "b").read_text() == "work"


def test_a_step_that_is_moved_before_an_edited_writer_does_not_keep_its_result(project):
    assert project.run(source(WRITE, LOOK)).result == "work"
    project.write("main", source(LOOK, WRITE.replace("work", "new")))
    assert retry(project, "--redo-stale").result == "" and (project.path / "a").read_text() == "new"


@pytest.mark.parametrize(("answer", "seen"), [("--keep", "work"), ("--redo-stale", "")])
def test_the_output_of_a_step_that_an_input_skips_is_asked_about(project, answer, seen):
    project.run(source(f"if build: {WRITE}", LOOK).replace("main()", "main(build: bool = True)"))
    asked = retry(project, "build=false")
    assert asked.code == 2 and "main/write (main.program.py:4): a" in asked.error["message"]
    assert retry(project, "build=false", answer).result == seen
    assert (project.path / "a").exists() == bool(seen)


def test_a_moved_step_sees_a_kept_write_between_two_that_are_alike(project):
    first, last = 'await sh("printf same > a", name="first")', 'await files.write("a", "same")'
    assert project.run(source(first, WRITE, last, LOOK)).result == "same"
    project.write("main", source(first, WRITE, LOOK, last))
    assert retry(project, "--redo", "first").result == "work"


@pytest.mark.parametrize(
    ("edited", "look", "seen"), [("printf new > a", 'seen = await files.read("a")', "new"), (":", LOOK, "")]
)
def test_a_step_that_one_retry_never_reached_is_judged_by_its_own_run(project, edited, look, seen):
    write = 'await sh("{}", name="write")'.format
    assert project.run(source(write("printf old > a"), look)).result == "old"
    project.write("main", source(write(edited), "raise ValueError"))
    assert retry(project).error["type"] == "ValueError"
    project.write("main", source(write(edited), look))
    assert retry(project, *(["--redo", "write"] if seen else [])).result == seen
