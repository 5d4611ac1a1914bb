import re

import pytest

import onyx_vm
from onyx_vm.api.agents import AgentOptions
from onyx_vm.guide import authoring_guide


def test_it_has_every_public_name_and_explains_every_option_of_an_agent():
    guide = authoring_guide()
    assert [name for name in onyx_vm.__all__ if not re.search(rf"(### |`){name}\b", guide)] == []
    options = guide.partition("### ProgramOptions")[2].partition("### Call")[0]
    explained = re.findall(r"^- `(\w+): .*?`: \S", options, re.MULTILINE)
    assert set(AgentOptions.__annotations__) - set(explained) == set()


@pytest.mark.parametrize(
    "usage",
    [
        "await fetch(",
        "secret('CRM_TOKEN')",
        "approve=careful",
        'await py("sales:best_sellers"',
        "from lib.escalate import",
        "batch=True",
        "await append(",
        "fallbacks",
        "fell_short=True",
        "[redacted:NAME]",
        '"attention"',
    ],
)
def test_it_shows_how_to_use(usage):
    assert usage in authoring_guide()


def test_it_has_no_links_to_pages_that_a_model_cannot_open():
    assert re.findall(r"\]\([^)]*\.md\b", authoring_guide()) == []
