"""Prints text and tables. Everything passes through `printable`, and nothing is read as Rich markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from meshfeed.cli.escaping import printable

_UNWRAPPED = 1 << 20


def console() -> Console:
    """Lines are wrapped for a terminal, and left whole for a pipe, so that `grep` finds them."""
    screen = Console()
    return screen if screen.is_terminal else Console(width=_UNWRAPPED)


def styled(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def say(text: str = "", style: str = "") -> None:
    console().print(styled(text, style))


def indented(screen: Console, text: Text, columns: int) -> None:
    line: RenderableType = Padding(text, (0, 0, 0, columns), expand=False)
    screen.print(line if screen.is_terminal else Text(" " * columns) + text, soft_wrap=not screen.is_terminal)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, right: Sequence[str] = ()) -> None:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        grid.add_column(heading, justify="right" if heading in right else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(styled, row))
    say()
    console().print(grid)
