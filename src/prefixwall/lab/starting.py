"""Starts real servers for the demo and the benchmarks, showing progress while they load."""

import contextlib
import os
import platform
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from prefixwall.config.database import DATABASE_VARIABLE
from prefixwall.config.editing import set_keys
from prefixwall.config.secret import SECRET_VARIABLE
from prefixwall.engines.vllm.launch import has_vllm
from prefixwall.errors import PrefixWallError
from prefixwall.lab.local_server import local_server, serve_command
from prefixwall.lab.managed_server import ManagedServer

# A phrase in the server's log and the stage that it marks, latest first.
_STAGES = (
    ("Application startup complete", "ready"),
    ("Waiting for application startup", "proving that it isolates"),
    ("KV cache size", "warming up"),
    ("Starting to load model", "loading the model (a download, the first time)"),
    ("Resolved architecture", "starting the engine"),
    ("", "importing vLLM"),
)


def require_engine() -> None:
    if has_vllm():
        return
    if sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64"):
        raise PrefixWallError(
            "vLLM is not installed in this environment. In a clone of PrefixWall, put `./run` "
            "before this command, which installs a CPU build; or install PrefixWall beside vLLM."
        )
    raise PrefixWallError(
        f"There is no CPU build of vLLM for {platform.system()} on {platform.machine()}. Run this "
        "on Linux (a container or WSL will do), or see the leak and the cure with no engine: "
        "`prefixwall bench probes --simulate`."
    )


@contextlib.contextmanager
def start_server(
    console: Console,
    model: str,
    flags: Sequence[str],
    settings: Mapping[str, object] | None,
    tenants: int,
) -> Iterator[ManagedServer]:
    """`settings` change the config that `prefixwall init` writes.

    With None the server is stock vLLM, which ignores the API keys.
    """
    require_engine()
    with contextlib.ExitStack() as stack:
        for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, ending, signal.signal(ending, _interrupt))
        # These may name a real deployment's secret and catalogue, which this server must not touch.
        for name in os.environ.keys() & {SECRET_VARIABLE, DATABASE_VARIABLE}:
            stack.callback(os.environ.__setitem__, name, os.environ.pop(name))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="prefixwall-")))
        server, log = ManagedServer(folder, tenants), folder / "server.log"
        set_keys(server.config, **(settings or {}))
        command = serve_command(model, flags, None if settings is None else server.config)
        console.print(f"Starting vLLM with {model}. This takes a minute or two.", markup=False)
        columns = (SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
        with Progress(*columns, console=console, transient=True) as progress:
            task = progress.add_task("")

            def show_stage() -> None:
                text = log.read_text(errors="replace")
                stage = next(stage for sign, stage in _STAGES if sign in text)
                if stage != progress.tasks[0].description and not console.is_terminal:
                    console.print(f"  {stage}")
                progress.update(task, description=stage)

            server.url = stack.enter_context(local_server(command, log, on_wait=show_stage)).url
        yield server


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Turns a signal into an exception, so that the clean-up that stops the server runs.

    The server is in a process session of its own, so the signal does not reach it.
    """
    raise KeyboardInterrupt
