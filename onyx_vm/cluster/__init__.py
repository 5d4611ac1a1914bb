"""Many machines: workers that take runs and steps from a shared Postgres store."""
