"""tokenloom bench"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress, TextColumn

from tokenloom.cli.flags import ApiKey, flag, with_engine_flags
from tokenloom.cli.terminal import note, printable
from tokenloom.errors import GenerationError
from tokenloom.options import DEFAULT_MODEL, Options
from tokenloom_bench.context import FEWEST_TOKENS, MOST_TOKENS, ContextPlan, sweep_contexts
from tokenloom_bench.failures import total_failure
from tokenloom_bench.load import Concurrency, Load, Poisson
from tokenloom_bench.records import BenchError, Json
from tokenloom_bench.report import build_report, read_report
from tokenloom_bench.roofline import measure_rooflines, shares
from tokenloom_bench.run import OnProgress, Plan, run
from tokenloom_bench.summary import Goal
from tokenloom_bench.text import print_report
from tokenloom_bench.workloads import CONTEXT, USUAL, open_workload

MOST_LOAD = 1024


def numbers(text: str, kind: type) -> list:
    """In order, or none at all if one of them is no number."""
    try:
        return sorted({kind(part) for part in text.replace(",", " ").split()})
    except ValueError:
        return []


def loads_in(text: str, option: str, kind: type) -> list:
    values = numbers(text, kind)
    if not values or not all(0 < value <= MOST_LOAD for value in values):
        raise BenchError(
            f"{option} must be numbers above 0 and up to {MOST_LOAD}, such as 1,2,4, not {text!r}."
        )
    return values


def lengths_in(text: str) -> list[int]:
    values = numbers(text, int)
    if not values or not all(FEWEST_TOKENS <= value <= MOST_TOKENS for value in values):
        raise BenchError(
            f"--context-lengths must be whole numbers of tokens from {FEWEST_TOKENS} to {MOST_TOKENS}, "
            f"such as 1024,4096, not {text!r}."
        )
    return values


def workload_names(given: list[str] | None, has_lengths: bool, is_random: bool) -> list[str]:
    usual = [CONTEXT] if has_lengths else USUAL[:1] if is_random else USUAL
    names = list(dict.fromkeys(given or usual))
    if has_lengths and CONTEXT not in names:
        raise BenchError("--context-lengths is for the context sweep. Add --workload context.")
    return names


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    columns = (*Progress.get_default_columns()[1:3], TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Warming up", total=1)

        def progress(text: str, share: float) -> None:
            bar.update(task, description=printable(text), completed=share, refresh=True)
            if not bar.console.is_terminal:
                note(f"{share:4.0%} {text}")

        yield progress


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
        flag(
            "workload",
            f"{', '.join(USUAL)}, which are the default. Or a .jsonl or text file. Or {CONTEXT}, in which "
            "the prompt grows up to the model's context, or to --max-context.",
        ),
    ] = None,
    context_lengths: Annotated[
        str | None, flag("context_lengths", "Prompt tokens for the context workload. By default they double.")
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
        bool, flag("compare", "Skip tokenloom's roofline, and its cache, speculation and int8 on and off.")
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
    names = workload_names(workload, context_lengths is not None, bool(random))
    lengths = [] if context_lengths is None else lengths_in(context_lengths)
    loads: list[Load] = [*map(Concurrency, loads_in(concurrency, "--concurrency", int))]
    loads = [*map(Poisson, loads_in(rate, "--rate", float))] if rate else loads
    workloads = [open_workload(name, prompt_tokens, output_tokens) for name in names if name != CONTEXT]
    plan = Plan(workloads, loads, repeats, requests, compare)
    if random and (url or model or not {"synthetic", CONTEXT}.issuperset(names)):
        raise BenchError("--random runs only the synthetic and context workloads, with no --url or --model.")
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
        with progress_bar() as progress:
            points = run(plan, subjects.targets, subjects.variants, progress)
        # An engine that was started here has its shares even with --no-compare, and they need its roofline.
        wanted = compare or (not url and "synthetic" in names)
        rooflines, cautions = measure_rooflines(subjects.targets if wanted else [], note)
        if CONTEXT in names:  # last, since Ctrl-C also ends a server that was started here
            note("Sweeping the context. --max-context shortens it, and Ctrl-C keeps what has been measured.")
            sweep = ContextPlan(output_tokens, repeats, lengths, options.max_context)
            deep_points, more_cautions = sweep_contexts(sweep, subjects.targets, note)
            points, cautions = points + deep_points, cautions + more_cautions
    if not points:
        raise BenchError(" ".join(["Nothing was measured.", *cautions]))
    report = build_report(plan, points, Goal(ttft_goal_ms, token_goal_ms), subjects.setting)
    report |= {"cautions": cautions, "shares": shares(rooflines, report["points"])}
    failed = total_failure(report)
    deliver(report | {"rooflines": rooflines if compare and not failed else {}}, out)
    if failed:
        raise GenerationError("Every request failed. The lines above say how.")
    return None


def deliver(report: Json, out: Path | None) -> None:
    print_report(report, printable)
    if out:
        from tokenloom_bench.files import write_report

        try:
            write_report(report, out)
        except OSError as error:
            raise BenchError(f"Can't write to {out}: {error.strerror}. Choose another --out.") from error
        note(f"The report is {out / 'report.html'}.")
