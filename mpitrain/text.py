"""Counts and tables in plain text."""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def align(rows: list[list[str]], left: int = 1) -> list[str]:
    """Rows as lines, with the first `left` columns flush left and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def and_more(count: int) -> str:
    """For a message that names the first of `count` things."""
    return f" (and {count - 1} more)" if count > 1 else ""
