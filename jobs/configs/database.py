"""A live SQLite database as an environment: see sqlite.yaml."""

import sqlite3
import time

_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)


class Database:
    """Each episode has its own copy in memory, which the model can only read."""

    def reset(self, database: str, solution: str) -> None:
        self._solution, self._result = solution, None
        self._connection = sqlite3.connect(":memory:")
        self._connection.executescript(database)
        self._connection.execute("PRAGMA temp_store = MEMORY")
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)
        # This refuses ATTACH, VACUUM INTO and PRAGMA, which are SQL's ways to a file.
        self._connection.set_authorizer(
            lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY
        )

    def query(self, sql: str) -> str:
        """Runs SQL on the table pets(name, color, city, owner).

        Args:
            sql: A SELECT statement.
        """
        deadline = time.monotonic() + 1
        self._connection.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        rows = self._connection.execute(sql).fetchmany(3)
        self._result = "\n".join(", ".join(map(str, row)) for row in rows)
        return self._result or "No rows."

    def get_reward(self) -> float:
        """Whether the last query found the answer. `accuracy` says whether the model gave it."""
        return float(self._result == self._solution)

    def close(self) -> None:
        if hasattr(self, "_connection"):  # an environment is also made just to list its tools
            self._connection.close()
