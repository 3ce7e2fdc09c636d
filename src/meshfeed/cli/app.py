"""The `meshfeed` command. Each subcommand imports what it needs when it runs, so that help comes at once."""

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def meshfeed() -> None:
    """See inside data files and input pipelines."""


@app.command()
def demo() -> None:
    """Train a tiny language model on 8 CPU devices from a packed loader, stop, and resume."""
    from meshfeed.cli.demo import demo

    demo()


def main() -> None:
    app(prog_name="meshfeed")
