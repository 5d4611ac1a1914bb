"""What a run works with on this machine. It exists before the run is recorded, and outlasts its restarts."""

import asyncio
from pathlib import Path

from harness.confinement.env_files import granted_secrets
from harness.confinement.paths import within
from harness.confinement.policy import Permissions
from harness.confinement.workspace import Workspace
from harness.errors import ConfigError
from harness.learned.folders import Project
from harness.providers.catalog import Models
from harness.toolbox import Toolbox
from onyx_vm.config import Config
from onyx_vm.host.surroundings import Surroundings
from onyx_vm.model.records import Launch
from onyx_vm.store import Database
from onyx_vm.store.runs import remember_permissions, remembered_permissions
from onyx_vm.store.transcripts import JournalTranscripts


class Environment:
    def __init__(
        self, config: Config, store: Database, options: Surroundings, launch: Launch, root: Path, project: str
    ) -> None:
        self.config, self.options, self.project = config, options, project
        self.store = store
        """Holds what belongs to the project. A dry run keeps its own journal in another."""
        self.workspace = Workspace(root, launch.permissions)
        self.models = options.models or Models(config, launch.model)
        self.toolbox = Toolbox(config, self.models, self._transcripts, self.project_at)

    def project_at(self, checkout: Path) -> Project:
        return Project.at(checkout, self.project, self.store.learned_sync())

    async def refresh_learned(self) -> None:
        """On a cluster, exchange the project's notes and skills with the store, if there are any."""
        if not self.store.is_shared:
            return
        project, sql = self.project_at(self.workspace.root), "SELECT 1 FROM learned WHERE project = ? LIMIT 1"
        if project.folder.exists() or self.store.query(sql, project.folder.name):
            from harness.learned.changes import refresh

            await asyncio.to_thread(refresh, project)

    def _transcripts(self) -> JournalTranscripts:
        from onyx_vm.chat_skills import add_chat_skills

        add_chat_skills()  # The passes are about to run, and must see every skill.
        return JournalTranscripts(self.store, self.project)

    def check_ready(self) -> None:
        """Raises if the run cannot be given its permissions here."""
        self._check_secrets(self.workspace.permissions)
        grants = self.workspace.grants
        if grants.open_imports or any(within(path, self.workspace.writable) for path in grants.own_code):
            from harness.confinement.backends.weaknesses import check_own_code

            check_own_code(self.workspace)

    def _check_secrets(self, permissions: Permissions) -> None:
        if self.options.stand_in is None:  # A test needs a value only for a request that it really sends.
            granted_secrets(permissions)

    def lacking(self, needs: list[str]) -> Permissions:
        """The part of a program's `needs` that the run does not have."""
        try:
            return self.workspace.permissions.lacks(Permissions.of(needs, self.workspace.root))
        except ValueError as error:
            raise ConfigError(str(error)) from None

    async def grant(self, wanted: Permissions) -> None:
        """Raises unless this project was allowed them before, or a person allows them now."""
        store, project, options = self.store, self.project, self.options
        remembered = remembered_permissions(store, project) if options.remembers_approvals else Permissions()
        if flags := remembered.lacks(wanted).flags():
            if not (options.approve and await options.approve(flags)):
                raise ConfigError(f"The program needs more than this run is allowed. Add: {' '.join(flags)}")
            remember_permissions(store, project, remembered_permissions(store, project).union(wanted))
        self._check_secrets(self.workspace.permissions.union(wanted))
        self.workspace.grant(wanted)

    async def aclose(self) -> None:
        await self.toolbox.aclose()
        if self.options.models is None:
            await self.models.aclose()
        self.workspace.close()
