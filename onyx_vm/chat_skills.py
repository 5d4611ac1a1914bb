"""The two skills that only the chat has. Learning is shown them too, so that it writes no copy."""

from harness.config import Settings
from harness.learned.folders import CHAT
from harness.providers.catalog import Models
from harness.skills.library import add_builtin
from onyx_vm.guide import authoring_guide
from onyx_vm.model_list import matching_models, model_table


def add_chat_skills() -> None:
    add_builtin(
        "programs",
        "The Onyx API. Load it before you write or change a *.program.py file, or when a cell needs more "
        "than your instructions show.",
        authoring_guide,
        agent=CHAT,
    )
    add_builtin("models", "The models that can be used here, with their prices.", models_table, agent=CHAT)


def models_table(text: str = "") -> str:
    settings = Settings.load()
    table = model_table(matching_models(Models(settings), settings, text, everything=False))
    return f"{table}\nPrices are dollars for a million tokens. `model=` takes a name or a role."
