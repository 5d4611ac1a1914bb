"""A bare SQLite commit for each step, or one for all that run at once."""

import sqlite3

from work import DATABASE, finish, job, mark, step

connection = sqlite3.connect(DATABASE)
connection.execute("PRAGMA journal_mode = WAL")
connection.execute(f"PRAGMA synchronous = {'NORMAL' if 'no fsync' in job.options else 'FULL'}")
connection.execute("CREATE TABLE IF NOT EXISTS steps (result)")
mark("begin")
for number in range(len(connection.execute("SELECT * FROM steps").fetchall()), job.steps):
    connection.execute("INSERT INTO steps VALUES (?)", [step(number)])
    if job.kind != "at once":
        connection.commit()
connection.commit()
mark("end")
finish(connection.execute("SELECT count(*) FROM steps").fetchone()[0])
