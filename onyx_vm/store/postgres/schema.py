"""What a Postgres store holds besides the portable tables. All of it is in the schema `onyx`."""

from onyx_vm.store.database import LEARNED_TABLE, TABLES
from onyx_vm.store.shared_objects import OBJECTS_TABLE

LEASE_SECONDS = 5
CHANNEL = "onyx"

_TYPES = {
    "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "key": "BIGINT PRIMARY KEY",
    "bytes": "BYTEA",
}

_CLUSTER = f"""
-- A session is one open store. `pid` is the server process behind its heartbeat.
CREATE TABLE sessions (id BIGINT PRIMARY KEY, pid INTEGER NOT NULL, seen TIMESTAMPTZ NOT NULL);

-- Each session numbers its transactions, to learn after a lost connection whether the last one landed.
CREATE TABLE commits (session BIGINT PRIMARY KEY, count BIGINT NOT NULL, time TIMESTAMPTZ NOT NULL);

CREATE TABLE leases (
    run BIGINT PRIMARY KEY REFERENCES runs ON DELETE CASCADE, session BIGINT, epoch BIGINT NOT NULL);

-- The runs that workers must see to their end. A parked one wakes when `state` has an `awaited` id.
CREATE TABLE queue (
    run BIGINT PRIMARY KEY REFERENCES runs ON DELETE CASCADE, pool TEXT NOT NULL, awaited BIGINT[],
    deaths INTEGER NOT NULL DEFAULT 0, fruitless INTEGER NOT NULL DEFAULT 0);

-- Commands sent to a pool. One with an `epoch` is wanted only by that owner of its run.
CREATE TABLE errands (
    id TEXT PRIMARY KEY, run BIGINT NOT NULL REFERENCES runs ON DELETE CASCADE, epoch BIGINT,
    request BYTEA NOT NULL, worker BIGINT, cancelled BOOLEAN NOT NULL DEFAULT FALSE, result BYTEA);

-- A dead process loses its connection at once. After a restart of the server, all get time to come back.
CREATE FUNCTION alive(session BIGINT) RETURNS BOOLEAN LANGUAGE sql AS $$
    SELECT EXISTS (
        SELECT FROM sessions WHERE id = session
        AND greatest(seen, pg_postmaster_start_time()) > clock_timestamp() - interval '{LEASE_SECONDS} s'
        AND (seen < pg_postmaster_start_time() OR EXISTS (SELECT FROM pg_stat_get_activity(sessions.pid))))
$$;

CREATE FUNCTION announce_run() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN PERFORM pg_notify('{CHANNEL}', NEW.run::text); RETURN NULL; END $$;
CREATE FUNCTION announce_all() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN PERFORM pg_notify('{CHANNEL}', ''); RETURN NULL; END $$;
CREATE TRIGGER announce AFTER INSERT ON signals FOR EACH ROW EXECUTE FUNCTION announce_run();
CREATE TRIGGER announce AFTER UPDATE OF epoch ON leases FOR EACH ROW EXECUTE FUNCTION announce_run();
CREATE TRIGGER announce AFTER INSERT ON state FOR EACH STATEMENT EXECUTE FUNCTION announce_all();
"""


def statements() -> list[str]:
    from procrastinate.schema import SchemaManager

    return [
        *(table.format(**_TYPES) for table in TABLES),
        OBJECTS_TABLE,
        LEARNED_TABLE,
        _CLUSTER,
        SchemaManager.get_schema(),
    ]
