"""A host or a secret that was not granted ends a run in one way, whatever asks for it."""

import pytest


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
