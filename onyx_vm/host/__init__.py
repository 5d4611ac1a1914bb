"""The process that owns a run: its journal, agents, keys and network. It performs what the guest asks for."""
