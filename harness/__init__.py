"""One agent: its loop, session, providers, tools and confinement. Knows nothing of programs.

The names below are imported on first use, so that importing one module does not load them all.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.agent import Agent as Agent
    from harness.config import Settings as Settings
    from harness.confinement.policy import Permissions as Permissions
    from harness.confinement.workspace import Workspace as Workspace
    from harness.errors import AgentStopped as AgentStopped
    from harness.errors import ConfigError as ConfigError
    from harness.errors import HarnessError as HarnessError
    from harness.errors import ProviderError as ProviderError
    from harness.errors import ToolError as ToolError
    from harness.events import Compaction as Compaction
    from harness.events import Done as Done
    from harness.events import Event as Event
    from harness.events import Retry as Retry
    from harness.events import TextDelta as TextDelta
    from harness.events import ToolEnd as ToolEnd
    from harness.events import ToolStart as ToolStart
    from harness.messages import Image as Image
    from harness.messages import Usage as Usage
    from harness.messages import User as User
    from harness.meter import Meter as Meter
    from harness.meter import Reservation as Reservation
    from harness.output import Output as Output
    from harness.providers.base import Model as Model
    from harness.providers.catalog import Models as Models
    from harness.session import JsonlSession as JsonlSession
    from harness.session import MemorySession as MemorySession
    from harness.session import Session as Session
    from harness.toolbox import Toolbox as Toolbox
    from harness.tools.base import Tool as Tool
    from harness.tools.base import ToolOutput as ToolOutput
    from harness.tools.base import tool as tool
else:
    _EXPORTS = {
        "agent": "Agent",
        "config": "Settings",
        "confinement.policy": "Permissions",
        "confinement.workspace": "Workspace",
        "errors": "AgentStopped ConfigError HarnessError ProviderError ToolError",
        "events": "Compaction Done Event Retry TextDelta ToolEnd ToolStart",
        "messages": "Image Usage User",
        "meter": "Meter Reservation",
        "output": "Output",
        "providers.base": "Model",
        "providers.catalog": "Models",
        "session": "JsonlSession MemorySession Session",
        "toolbox": "Toolbox",
        "tools.base": "Tool ToolOutput tool",
    }
    _MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'harness' has no attribute {name!r}")
        return getattr(import_module(f"harness.{_MODULES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
