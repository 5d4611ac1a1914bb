"""The [learning] table of config.toml, and each project's switch."""

from typing import Annotated, Literal, Self, get_args

from msgspec import Meta, Struct

from harness.config import Settings
from harness.errors import ConfigError
from harness.learned.changes import changing
from harness.learned.files import encode, read_stored
from harness.learned.folders import SWITCH, Project

Pass = Literal["distil", "scout", "sharpen", "consolidate_memory", "curate"]
PASSES: tuple[Pass, ...] = get_args(Pass)
"""The most valuable come first, since a budget may end a round early."""

_HOURS = {"relaxed": 4, "balanced": 2, "fast": 1}


class AgentSettings(Struct, forbid_unknown_fields=True):
    """In an agent's table, None defers to [learning]. There, None is the default."""

    distil: bool | None = None
    scout: bool | None = None
    sharpen: bool | None = None
    consolidate_memory: bool | None = None
    curate: bool | None = None
    autonomous: bool | None = None


class LearningSettings(AgentSettings):
    cadence: Literal["relaxed", "balanced", "fast"] = "balanced"
    budget: Annotated[float, Meta(gt=0, le=1e9)] = 2
    """Dollars for one round on demand, or for a day of rounds in the background."""
    agents: dict[str, AgentSettings] = {}

    @classmethod
    def of(cls, settings: Settings) -> Self:
        try:
            return settings.section("learning", cls)
        except ConfigError as error:
            raise ConfigError(
                f"{error}\nAfter an upgrade from 0.1.0, remove enabled, scheduled, review_instructions and "
                "consolidate_workspace, and switch learning on with `onyx learn start` (CHANGELOG.md)."
            ) from None

    @property
    def hours(self) -> int:
        return _HOURS[self.cadence]

    def allows(self, name: Pass, agent: str) -> bool:
        return self._of(agent, name) is not False

    def is_autonomous(self, agent: str) -> bool:
        return bool(self._of(agent, "autonomous"))

    def _of(self, agent: str, name: str) -> object:
        own = getattr(self.agents.get(agent), name, None)
        return getattr(self, name) if own is None else own


class Switch(Struct):
    """Whether a project learns in the background. It has none until that was offered or chosen."""

    root: str
    on: bool = False
    budget: float | None = None
    """Dollars a day, in place of those in config.toml."""
    model: str | None = None
    version: Literal[1] = 1

    def save(self, project: Project) -> None:
        with changing(project, "", "") as draft:
            draft.put_bookkeeping(project.folder / SWITCH, encode(self))


def switch_of(project: Project) -> Switch | None:
    return read_stored(project.folder / SWITCH, Switch)
