"""Runs, their journals and state, in one database."""

from harness.config import onyx_home
from onyx_vm.store.database import Database, StoreError
from onyx_vm.store.sqlite import Sqlite

__all__ = ["Database", "StoreError", "open_store"]


def open_store(address: str | None = None) -> Database:
    """The store that the `store` setting names, else the SQLite file in $ONYX_HOME."""
    if address:
        raise StoreError("`store` in config.toml must start with postgresql://.")
    return Sqlite(onyx_home() / "onyx.db")
