"""What can be wrong with a row, and the limits on one."""

MAX_ROW_CHARACTERS = 8_000_000
MAX_NESTING = 64
MAX_TURNS = 1000

# What the user should know of a row that is kept: a detail for each reason.
Notes = dict[str, str]


class BadRow(Exception):
    """A row that cannot be used. Rows are counted by `reason`; `detail` names field and fix."""

    def __init__(self, reason: str, detail: str, length: int | None = None) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail
        self.length = length  # in tokens, if it got that far
