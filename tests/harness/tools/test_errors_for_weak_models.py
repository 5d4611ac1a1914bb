"""Each error ends with the call that would have worked."""

import pytest
from support.agents import results_of
from support.toolkit import call as use
from support.toolkit import write

from harness import Agent
from harness.errors import ToolError
from harness.providers.dialects.schemas import portable
from harness.testing import call, scripted_model
from harness.tools.files import file_tools

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("mistake", "ending"),
    [
        (call("read_file"), 'Call read_file again with {"path": …}.'),
        (call("Wrte_File"), 'Call write_file with {"path": …, "content": …}.'),
        (call("read_file", path="lantern.py"), 'Call read_file again with "path": "src/lantern.py".'),
        (call("read_file", path="/path/to/Lantern"), 'Call read_file again with "path": "src/lantern.py".'),
        (call("read_file", path="util.py"), "one of these paths: lib/util.py, src/util.py"),
        (call("read_file", path="parseDate"), 'call grep with {"pattern": "parseDate"}.'),
        (call("read_file", path="other.md"), 'call glob with {"pattern": "*"}.'),
        (call("edit_file", path="/a.txt", old="a", new="b"), 'Call edit_file again with "path": "a.txt".'),
        (call("write_file", path="/b.txt", content="b"), 'call write_file again with "path": "b.txt".'),
        (call("write_file", path="src", content="b"), "with a path that ends in the file's name."),
    ],
)
async def test_the_error_says_what_to_call(workspace, root, mistake, ending):
    write(root, {"a.txt": "a", "src/lantern.py": "", "src/util.py": "", "lib/util.py": ""})
    await (agent := Agent(scripted_model([mistake, "ok"]), tools=file_tools(workspace))).run("Go.")
    [result] = results_of(agent)
    assert result.is_error and result.text.endswith(ending)
    assert (root / "a.txt").read_text() == "a"


async def test_arguments_in_one_more_object_are_taken_as_meant(workspace, root):
    wrapped = call("write_file", arguments={"path": "a.txt", "content": "a"})
    await Agent(scripted_model([wrapped, "ok"]), tools=file_tools(workspace)).run("Go.")
    assert (root / "a.txt").read_text() == "a"


@pytest.mark.parametrize("path", ["answers.txt", "answer.txt", "keys/answer.txt", "solution.py"])
async def test_no_advice_names_a_hidden_file(workspace, root, path):
    write(root, {"keys/answers.txt": "", "src/solution.py": ""})
    with pytest.raises(ToolError) as caught:
        await use(workspace.narrow(hidden=["keys", "src/solution.py"]), "read_file", path=path)
    assert "again" not in str(caught.value)


async def test_a_copy_with_line_numbers_is_not_written(workspace, root):
    write(root, {"a.txt": "one\ntwo\n"})
    copies = {"copy.txt": "1\tone\n2\ttwo\n", "table.tsv": "1\tuno\n2\tdos\n"}
    writes = [call("write_file", path=path, content=content) for path, content in copies.items()]
    script = [call("read_file", path="a.txt"), *writes, "ok"]
    await Agent(scripted_model(script), tools=file_tools(workspace)).run("Go.")
    assert [(root / path).exists() for path in copies] == [False, True]


def test_a_count_too_large_for_a_grammar_is_sent_in_words():
    fields = {"text": {"maxLength": 5000, "description": "Why."}, "tags": {"maxItems": 3}}
    assert portable({"properties": fields})["properties"] == {
        "text": {"description": "Why. At most 5000 characters."},
        "tags": {"maxItems": 3},
    }
