"""The sections that show what speed must not cost."""

import itertools

from .measure import Command, Runner, command
from .report import Row, Section, Target, table

MODES = ("threads", "children")


def oversubscription(runner: Runner) -> Section:
    counts = sorted({1, runner.cores, 2 * runner.cores, 4 * runner.cores})
    rows: list[Row] = []
    targets = []
    for mode, work in itertools.product(MODES, (0, 4000)):
        size = f"{work // 1000} µs" if work else "empty"
        shares = []
        for graph in ("independent", "stencil"):
            case = command("distworker", graph, mode, work=work, tasks=8192 if work else 65536)
            found = runner.interleave({n: [case.plus(workers=n)] for n in counts}, 5)
            times = [result.ns for result in found.values()]
            shares.append(min(times) / times[-1])
            rows.append([f"{mode}, {graph}, {size}", *times, shares[-1]])
        title = f"4 times more {mode} than CPUs: {size} tasks"
        targets.append(Target(title, "throughput ÷ its best", min(shares), at_least=0.5))
    return Section(table(["ns a task with workers:", *map(str, counts), "ratio"], rows), targets)


def tracing(runner: Runner) -> Section:
    rows: list[Row] = []
    targets = []
    for mode in MODES:
        costs = []
        for graph in ("independent", "chain", "stencil"):
            case = command("distworker", graph, mode)
            found = runner.interleave({on: [case.plus(trace=on)] for on in (0, 1)}, 15)
            costs.append(found[1].ns / found[0].ns)
            rows.append([f"{mode}, {graph}", found[0].ns, found[1].ns, costs[-1]])
        targets.append(Target(f"tracing empty tasks: {mode}", "on ÷ off", max(costs), at_most=1.5))
    return Section(table(["ns a task", "off", "on", "ratio"], rows), targets)


def idle(runner: Runner) -> Section:
    rows: list[Row] = []
    targets = []
    for mode in MODES:
        found = runner.run(command("distworker", "idle", mode, seconds=1))
        used = [found["idle_percent"], found["waiting_percent"]]
        rows.append([mode, *used])
        targets.append(Target(f"idle or waiting: {mode}", "% of a core", max(used), at_most=0.1))
    return Section(table(["% of a core", "idle", "waiting"], rows), targets)


def allocations(runner: Runner) -> Section:
    graphs = ("independent", "chain", "stencil", "tree", "random")
    rows: list[Row] = []
    targets = []
    for mode in (*MODES, "replay"):
        cases = [command("distworker", graph, mode, allocations=1, seconds=0.2) for graph in graphs]
        counts = [1000 * runner.run(case)["allocations_per_task"] for case in cases]
        rows.append([mode, *counts])
        targets.append(Target(f"allocations: {mode}", "per 1,000 tasks", max(counts), at_most=1))
    return Section(table(["allocations per 1,000 tasks", *graphs], rows), targets)


def death(runner: Runner) -> Section:
    kills = 30 if runner.quick else 200
    found = runner.run(command("distworker", "death", kills=kills))
    row: Row = [str(kills), found["median_ms"], found["worst_ms"]]
    return Section(
        table(["deaths", "median, ms", "worst, ms"], [row]),
        [Target("a child's death is reported", "worst delay, ms", found["worst_ms"], at_most=10)],
    )


def memory(runner: Runner) -> Section:
    tasks = 2_000_000 if runner.quick else 100_000_000
    lap = 10_000

    def stream(graph: str, mode: str, count: int) -> tuple[int, Command]:
        return count, command("distworker", graph, mode, tasks=lap, repeat=count // lap, samples=1)

    cases = {
        "stencil on threads": stream("stencil", "threads", tasks),
        "chain in children": stream("chain", "children", tasks // 10),
        "a new address each": (tasks // 10, command("distworker", "tokens", tasks=tasks // 10)),
    }
    rows: list[Row] = []
    targets = []
    for name, (count, case) in cases.items():
        found = runner.run(case)
        rss = found["peak_rss_mib"]
        rows.append([name, count, found["ns_per_task"], rss])
        targets.append(Target(f"{count:,} tasks: {name}", "peak RSS, MiB", rss, at_most=64))
    return Section(table(["", "tasks", "ns a task", "peak RSS, MiB"], rows), targets)


def growth(runner: Runner) -> Section:
    cases = {"buffers": "live buffers", "readers": "readers of a buffer", "rows": "rows of a tile"}
    sizes = (1000, 10_000, 100_000)
    rows: list[Row] = []
    targets = []
    for name, title in cases.items():
        ratios = []
        for mode in MODES:
            case = command("distworker", name, mode)
            found = runner.interleave({size: [case.plus(size=size)] for size in sizes}, 3)
            times = [result.ns for result in found.values()]
            ratios.append(times[-1] / times[0])
            rows.append([f"{title}, {mode}", *times, ratios[-1]])
        targets.append(Target(title, "cost at 100,000 ÷ at 1,000", max(ratios), at_most=2))
    return Section(table(["ns a task", *(f"{size:,}" for size in sizes), "ratio"], rows), targets)


def clients(runner: Runner) -> Section:
    found = runner.run(command("distworker", "jobs", "threads"))
    task, job = found["ns_per_task"], found["ns_per_job"]
    cases = {size: [command("distworker", "blocked", "threads", size=size)] for size in (100, 1000)}
    few, many = (result.ns for result in runner.interleave(cases, 5).values())
    rows: list[Row] = [
        ["a task of a chain", task],
        ["the same in a job", found["ns_per_task_in_job"]],
        ["creating, waiting for and ending a job", job],
        ["resuming one of 100 blocked tasks", few],
        ["resuming one of 1,000 blocked tasks", many],
    ]
    targets = [
        Target("a job", "cost ÷ a task's", job / task, at_most=1.5),
        Target("blocked tasks", "cost at 1,000 ÷ at 100", many / few, at_most=2),
    ]
    return Section(table(["", "ns"], rows), targets)
