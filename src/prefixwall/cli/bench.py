"""`prefixwall bench`. Each experiment starts its own servers, and passes unknown flags to vLLM."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefixwall import SMALL_MODEL
from prefixwall.cli.options import PASS_THROUGH
from prefixwall.errors import PrefixWallError

if TYPE_CHECKING:
    from prefixwall.lab.bench.setup import Setup

app = typer.Typer(
    no_args_is_help=True,
    help="The paper's experiments. Each writes JSON and a figure; unknown flags go to vLLM.",
)

OUT = Path("bench-results")
_GENERATING_OPTIONS = ("names", "users", "prompt_tokens", "system_prompts", "system_tokens")

Model = Annotated[str, typer.Option(help="The model to serve.")]
Out = Annotated[Path, typer.Option(help="The folder for results.")]
Repeats = Annotated[int, typer.Option(min=1, help="Repetitions, for the spread.")]
Text = Annotated[Path, typer.Argument(help="Conversations in ShareGPT's format.")]
Users = Annotated[int, typer.Option(min=1)]
Requests = Annotated[int, typer.Option(min=1, help="For each user.")]
Tokens = Annotated[int, typer.Option(min=16)]
Load = Annotated[
    float,
    typer.Option(
        min=0.001, help="The request rate, as a share of what the server can take in misses."
    ),
]


def _setup(context: typer.Context, model: str, out: Path, repeats: int = 1) -> "Setup":
    from prefixwall.lab.bench.setup import Setup

    return Setup(model, context.args, out, repeats)


@app.command(context_settings=PASS_THROUGH)
def workloads(
    context: typer.Context,
    text: Annotated[
        Path,
        typer.Argument(
            help="Conversations in ShareGPT's format, to make workloads from. Or ready ones: a "
            ".csv file with the columns user_id and sentence, or a folder of such files."
        ),
    ],
    names: Annotated[
        list[str] | None, typer.Option("--workload", help="1 to 5, or apps. Default: all six.")
    ] = None,
    users: Users = 10,
    requests: Annotated[
        int | None, typer.Option(min=1, help="For each user. Default: 100, or all of a CSV file.")
    ] = None,
    prompt_tokens: Tokens = 112,
    system_prompts: Annotated[int, typer.Option(min=1, help="In the apps workload.")] = 40,
    system_tokens: Tokens = 512,
    load: Load = 0.3,
    model: Model = SMALL_MODEL,
    repeats: Repeats = 3,
    out: Out = OUT,
) -> None:
    """Hit rate and TTFT of stock vLLM, a salt per tenant, the default and selective."""
    from prefixwall.lab.bench.shapes import APPS, BETWEEN_USERS
    from prefixwall.lab.bench.workloads import Sizes, run_files, run_generated

    paths = sorted(text.iterdir()) if text.is_dir() else [text]
    if files := [path for path in paths if path.suffix.lower() == ".csv"]:
        for option in context.command.params:
            source = context.get_parameter_source(option.name or "")
            if option.name in _GENERATING_OPTIONS and source and source.name == "COMMANDLINE":
                raise PrefixWallError(f"A CSV file is run as it is. Leave out {option.opts[0]}.")
        run_files(_setup(context, model, out, repeats), files, requests, load)
        return
    if text.is_dir():
        raise PrefixWallError(f"{text} holds no .csv file.")
    known = [*BETWEEN_USERS, APPS]
    if not set(names or ()) <= set(known):
        raise PrefixWallError(f"--workload must be one of {', '.join(known)}.")
    sizes = Sizes(users, requests or 100, prompt_tokens, load, system_prompts, system_tokens)
    run_generated(_setup(context, model, out, repeats), text, names or known, sizes)


@app.command(context_settings=PASS_THROUGH)
def guess(
    context: typer.Context, model: Model = SMALL_MODEL, repeats: Repeats = 3, out: Out = OUT
) -> None:
    """Twenty guesses at a secret, the ninth right, under each policy."""
    from prefixwall.lab.bench.guess import run

    run(_setup(context, model, out, repeats))


@app.command(context_settings=PASS_THROUGH)
def overlap(
    context: typer.Context,
    models: Annotated[list[str] | None, typer.Option("--model", help="Repeatable.")] = None,
    lengths: Annotated[
        list[int] | None, typer.Option("--prefix-tokens", min=1, help="Default: 32, 128, 512.")
    ] = None,
    loads: Annotated[
        list[float] | None, typer.Option("--load", min=0.001, help="Default: 0.1, 0.5, 1.5.")
    ] = None,
    pairs: Annotated[int, typer.Option(min=5, help="Hits, and misses, for each point.")] = 50,
    repeats: Repeats = 3,
    out: Out = OUT,
) -> None:
    """How far hit and miss TTFTs overlap, by prefix length, request rate and model."""
    from prefixwall.lab.bench.overlap import run

    models = models or [SMALL_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"]
    setup = _setup(context, models[0], out, repeats)
    run(setup, models, lengths or [32, 128, 512], loads or [0.1, 0.5, 1.5], pairs)


@app.command(context_settings=PASS_THROUGH)
def theta(
    context: typer.Context,
    text: Text,
    thetas: Annotated[
        list[float] | None, typer.Option("--theta", min=0, max=1, help="Default: 0 to 1 by 0.25.")
    ] = None,
    workload: Annotated[str, typer.Option(help="apps, or 1 to 5.")] = "apps",
    users: Users = 10,
    requests: Requests = 100,
    prompt_tokens: Annotated[
        int | None,
        typer.Option(min=16, help="Default: 256 in a system prompt of apps, 112 in a template."),
    ] = None,
    system_prompts: Annotated[int, typer.Option(min=1, help="In the apps workload.")] = 250,
    pairs: Annotated[
        int | None,
        typer.Option(
            min=2, help="In place of the sweep, time this many rounds with and without theta."
        ),
    ] = None,
    load: Load = 0.8,
    activator_window: Annotated[float, typer.Option(min=0.1, help="In seconds.")] = 30,
    activator_samples: Annotated[int, typer.Option(min=5)] = 10,
    model: Model = SMALL_MODEL,
    repeats: Repeats = 3,
    out: Out = OUT,
) -> None:
    """Hit rate and TTFT of selective against the Activator's threshold."""
    from prefixwall.lab.bench import activator_cost
    from prefixwall.lab.bench.shapes import APPS, BETWEEN_USERS
    from prefixwall.lab.bench.theta import run
    from prefixwall.lab.bench.workloads import Sizes

    if workload not in (known := [*BETWEEN_USERS, APPS]):
        raise PrefixWallError(f"--workload must be one of {', '.join(known)}.")
    setup = _setup(context, model, out, repeats)
    tokens = prompt_tokens or (256 if workload == APPS else 112)
    sizes = Sizes(users, requests, tokens, load, system_prompts, tokens)
    if pairs:
        activator_cost.run(setup, sizes, pairs, activator_window, activator_samples)
    else:
        swept = sorted(set(thetas or [0, 0.25, 0.5, 0.75, 1]))
        run(setup, text, workload, swept, sizes, activator_window, activator_samples)


@app.command(context_settings=PASS_THROUGH)
def probes(
    context: typer.Context,
    secrets: Annotated[int, typer.Option(min=2, help="Candidates for the secret.")] = 8,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Use a model of the cache, and no engine.")
    ] = False,
    baseline: Annotated[
        str | None, typer.Option(help="safekv: also probe that design, which is always simulated.")
    ] = None,
    pii_model: Annotated[
        str | None, typer.Option(help="For --baseline safekv. Default: dslim/bert-base-NER.")
    ] = None,
    model: Model = SMALL_MODEL,
    out: Out = OUT,
) -> None:
    """How many secrets each probing strategy tells apart under each policy."""
    from prefixwall.lab.bench.probes import run
    from prefixwall.lab.safekv.classifier import PII_MODEL, Classifier

    if baseline not in (None, "safekv"):
        raise PrefixWallError("--baseline must be safekv.")
    if pii_model and not baseline:
        raise PrefixWallError("--pii-model needs --baseline safekv.")
    safekv = Classifier(pii_model or PII_MODEL) if baseline else None
    run(_setup(context, model, out), secrets, simulate, safekv)


@app.command()
def cost(
    context: typer.Context,
    tracked_blocks: Annotated[int, typer.Option(min=1024, help="In selective's ledger.")] = 2**20,
    repeats: Repeats = 3,
    out: Out = OUT,
) -> None:
    """Time that the engine half adds to a request, and what selective's ledger costs."""
    from prefixwall.lab.bench.cost import run

    run(_setup(context, "none", out, repeats), tracked_blocks)


@app.command(context_settings=PASS_THROUGH)
def throughput(
    context: typer.Context,
    requests: Annotated[int, typer.Option(min=1, help="In each round.")] = 32,
    concurrency: Annotated[int, typer.Option(min=1)] = 8,
    prompt_tokens: Tokens = 64,
    output_tokens: Annotated[int, typer.Option(min=1)] = 8,
    model: Model = SMALL_MODEL,
    repeats: Repeats = 10,
    out: Out = OUT,
    starts: Annotated[int, typer.Option(min=1, help="Of both servers, with all rounds each.")] = 1,
) -> None:
    """Throughput and CPU time beside stock vLLM's, with nothing to share."""
    from prefixwall.lab.bench.throughput import Sizes, run

    sizes = Sizes(requests, concurrency, prompt_tokens, output_tokens)
    run(_setup(context, model, out, repeats), sizes, starts)
