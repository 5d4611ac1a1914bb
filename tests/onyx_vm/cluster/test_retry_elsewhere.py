import shutil

import pytest

from onyx_vm.cluster.workspace_id import WorkspaceMissing
from onyx_vm.service import Onyx


@pytest.mark.anyio
async def test_a_retry_is_neither_planned_nor_queued_in_another_folder_of_that_name(cluster, project):
    project.write("main", "\n@program\nasync def main() -> None:\n    await files.write('a', 'work')")
    with Onyx(project.path) as onyx:
        run = (await onyx.run("main")).run
        assert (await onyx.plan(onyx.retry_launch(run)))[0].kept
        shutil.rmtree(project.path / ".onyx")
        for action in (onyx.plan, onyx.queue):
            with pytest.raises(WorkspaceMissing):
                await action(onyx.retry_launch(run))
        assert onyx.find("last").id == run
