"""A host or a secret that was not granted ends a run in one way, whatever asks for it."""

import pytest
from support.server import call


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("sh('touch ran', env={'T': secret('CRM')})", "--allow-secret CRM"),
        ("sh('touch ran', net=['index.test'])", "--allow-host index.test"),
        ("fetch('https://index.test/')", "--allow-host index.test"),
    ],
)
def test_nothing_ran_so_the_status_is_2(project, line, flag):
    done = project.run(
        f"\nfrom onyx_vm import fetch, secret\n@program\nasync def main() -> None:\n    await {line}"
    )
    assert (done.code, done.error["type"]) == (2, "InvalidProgram") and flag in done.error["message"]
    assert not (project.path / "ran").exists()


def test_a_model_is_told_once_what_a_marker_is(project, server):
    project.write(".env", "API_KEY=a-value-in-a-file\n")
    server.script = [[call("shell", command=line) for line in ("ls -a", "cat .env", "cat .env")], "Done."]
    assert project.run("\n@program\nasync def main() -> None:\n    await run(prompt='Go')").code == 0
    assert ["holds the real value" in each for each in server.requests[-1].results] == [False, True, False]
