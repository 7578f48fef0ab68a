"""`prefixwall demo`."""

import typer


def demo() -> None:
    """Show the leak and the cure on a real engine, on this machine."""
    from rich.console import Console

    from prefixwall.lab.demo import run_demo

    if not run_demo(Console(highlight=False)):
        typer.echo("The demo did not come out as it should. Please report this.", err=True)
        raise typer.Exit(1)
