"""tokenloom bench"""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from tokenloom.cli.flags import ApiKey, flag, with_engine_flags
from tokenloom.cli.terminal import note, printable
from tokenloom.errors import GenerationError
from tokenloom.options import DEFAULT_MODEL, Options
from tokenloom_bench.load import Concurrency, Load, Poisson
from tokenloom_bench.records import BenchError, Json
from tokenloom_bench.report import build_report, cautions, findings, read_report, table
from tokenloom_bench.run import Plan, run
from tokenloom_bench.summary import Goal
from tokenloom_bench.workloads import NAMES, open_workload

MOST_LOAD = 1024


def numbers(text: str, option: str, kind: type) -> list:
    try:
        values = sorted({kind(part) for part in text.replace(",", " ").split()})
    except ValueError:
        values = []
    if not values or not all(0 < value <= MOST_LOAD and math.isfinite(value) for value in values):
        raise BenchError(
            f"{option} must be numbers above 0 and up to {MOST_LOAD}, such as 1,2,4, not {text!r}."
        )
    return values


@with_engine_flags
def bench(
    options: Options,
    model: Annotated[
        str | None, flag("model", "The model to start. With --url, the name to ask for.")
    ] = None,
    url: Annotated[
        list[str] | None, flag("url", "Measure this server. Give it several times to compare.")
    ] = None,
    api_key: ApiKey = None,
    random: Annotated[
        str | None, flag("random", "Drive random weights in process, such as llama-1b or gpt-oss-20b.")
    ] = None,
    workload: Annotated[
        list[str] | None,
        flag("workload", f"{', '.join(NAMES)}, or a .jsonl or text file. By default, all five."),
    ] = None,
    concurrency: Annotated[str, flag("concurrency", "Users at once.")] = "1,2,4,8",
    rate: Annotated[str | None, flag("rate", "Poisson arrivals a second, in place of --concurrency.")] = None,
    prompt_tokens: Annotated[int, flag("prompt_tokens", "Of a synthetic prompt.", min=1, max=10**6)] = 64,
    output_tokens: Annotated[int, flag("output_tokens", "Of a reply.", min=1)] = 32,
    requests: Annotated[
        int | None, flag("requests", "In each round. By default, enough for the load.", min=1)
    ] = None,
    repeats: Annotated[int, flag("repeats", "Rounds at each load.", min=1)] = 2,
    ttft_goal_ms: Annotated[float, flag("ttft_goal_ms", "For goodput.", min=0, max=1e9)] = Goal().ttft_ms,
    token_goal_ms: Annotated[float, flag("token_goal_ms", "For goodput.", min=0, max=1e9)] = Goal().token_ms,
    compare: Annotated[
        bool, flag("compare", "On tokenloom, measure the cache, speculation and int8 on and off.")
    ] = True,
    out: Annotated[Path | None, flag("out", "A folder for the JSON, CSV and HTML.")] = None,
    render: Annotated[
        Path | None, flag("render", "Show a stored report.json again, and measure nothing.")
    ] = None,
) -> None:
    """Measure time to first token against tokens a second."""
    from tokenloom.cli.subjects import Subjects

    if out:
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BenchError(
                f"--out {out} can't be made: {error.strerror}. Choose another folder."
            ) from error
    if render:
        return deliver(read_report(render), out)
    names = dict.fromkeys(workload or (NAMES[:1] if random else NAMES))
    loads: list[Load] = [*map(Concurrency, numbers(concurrency, "--concurrency", int))]
    loads = [*map(Poisson, numbers(rate, "--rate", float))] if rate else loads
    plan = Plan(
        [open_workload(name, prompt_tokens, output_tokens) for name in names],
        loads,
        repeats,
        requests,
        compare,
    )
    if random and (url or model or list(names) != ["synthetic"]):
        raise BenchError("--random runs only the synthetic workload, with no --url or --model.")
    with ExitStack() as stack:
        subjects = Subjects(stack, options)
        if url:
            subjects.add_servers(url, api_key, model)
        elif random:
            subjects.add_random(random)
        else:
            subjects.add_model(
                model or DEFAULT_MODEL, compare and any(each.sweeps for each in plan.workloads)
            )
        columns = (*Progress.get_default_columns()[1:3], TextColumn("{task.description}", markup=False))
        with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
            task = bar.add_task("Warming up", total=1)

            def progress(text: str, share: float) -> None:
                bar.update(task, description=printable(text), completed=share, refresh=True)
                if not bar.console.is_terminal:
                    note(f"{share:4.0%} {text}")

            points = run(plan, subjects.targets, subjects.variants, progress)
    report = build_report(plan, points, Goal(ttft_goal_ms, token_goal_ms), subjects.setting)
    deliver(report | {"shares": subjects.shares(report["points"])}, out)
    if all(record.error for point in points for record in point.records):
        raise GenerationError("Every request failed. The cautions above say how.")
    return None


def deliver(report: Json, out: Path | None) -> None:
    header, *rows = table(report)
    columns = [
        Column(name, justify="right" if at > 2 else "left", overflow="fold") for at, name in enumerate(header)
    ]
    grid, console = Table(*columns, box=None, pad_edge=False), Console()
    for row in rows:
        grid.add_row(*(Text(printable(value)) for value in row))
    Console(width=console.width if console.is_terminal else 200).print(grid)
    for line in (*findings(report), *(f"Caution: {caution}" for caution in cautions(report))):
        print(printable(line))
    if out:
        from tokenloom_bench.files import write_report

        try:
            write_report(report, out)
        except OSError as error:
            raise BenchError(f"Can't write to {out}: {error.strerror}. Choose another --out.") from error
        note(f"The report is {out / 'report.html'}.")
