"""Steps per second beside the peers', timed in turns. Run it on a quiet machine.

    python benchmarks/speed [BENCHMARK ...]

The first run installs the peers in an environment of their own. Ogive learns on the CPU, even
beside a GPU, except in the rows that `--also device=gpu` adds.
"""

import argparse
import subprocess
import sys
import timeit
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import limits
from peers import DEFAULT_PEERS_DIRECTORY, peers_python
from timing import Runner
from workloads import BENCHMARKS, Benchmark, Peer

COLUMNS = "Benchmark | Agent | Steps/s | Ogive's ratio | Range | Start-up s | Peak MB"


def launched(
    python: str, benchmark: Benchmark, who: Peer, seconds: float, threads: int = 0
) -> Runner:
    """A runner past its warm-up and one trial repeat."""
    given = {
        "algo": who.algo,
        "env": benchmark.env,
        "round": benchmark.round,
        "settings": who.settings,
        "source": who.source and str(who.source / "src"),
    }
    given |= {"warm_up": who.warm_up or benchmark.warm_up, "predict": benchmark.predicts}
    runner = Runner(python, who.script, given, threads)
    runner.start_up = runner.answer()["seconds"]
    runner.trial = runner.measure(seconds)["rate"]
    return runner


def at_best_threads(python: str, benchmark: Benchmark, peer: Peer, seconds: float) -> Runner:
    both = [launched(python, benchmark, peer, seconds, threads) for threads in (1, 2)]
    slower, faster = sorted(both, key=lambda runner: runner.trial)
    slower.close()
    return faster


def launch_all(benchmark: Benchmark, given: argparse.Namespace) -> list[tuple[Peer, Runner]]:
    """Ogive comes first."""
    settings = {"preset": "paper"} | benchmark.changes
    paper = Peer(f"Ogive `{settings['preset']}`", benchmark.algo, settings, "run_ogive.py")
    ours = [paper]
    if benchmark.default is not None and given.default:
        ours.append(replace(paper, name="Ogive `default`", settings=benchmark.default))
    ours += [
        replace(who, name=f"{who.name}, `{name}={value}`", settings=who.settings | {name: value})
        for name, value in (change.split("=") for change in given.also)
        for who in ours
    ]
    ours += [
        replace(who, name=f"{who.name}, {given.against.name}", source=given.against, beside=index)
        for index, who in enumerate(ours if given.against else ())
    ]
    ours += [
        replace(who, name=f"{who.name}, {given.python}", python=given.python, beside=index)
        for index, who in enumerate(ours if given.python else ())
    ]
    entries = []
    for who in ours + benchmark.peers:
        if who.script == "run_ogive.py":
            python = who.python or sys.executable
            entries.append((who, launched(python, benchmark, who, given.seconds)))
        elif not given.alone:
            runner = at_best_threads(peers_python(given.peers), benchmark, who, given.seconds)
            threads = "1 thread" if runner.threads == 1 else "2 threads"
            entries.append((replace(who, name=f"{who.name}, {threads}"), runner))
    return entries


def run(name: str, given: argparse.Namespace) -> None:
    benchmark = BENCHMARKS[name]
    entries, repeats, machine = launch_all(benchmark, given), [], []
    for _ in range(given.repeats):
        repeats.append([runner.measure(given.seconds) for _, runner in entries])
        machine.append((limits.matrix_rate(), limits.simulator_rate(benchmark.env)))
    for index, (who, runner) in enumerate(entries):
        runner.close()
        ratios = sorted(repeat[who.beside]["rate"] / repeat[index]["rate"] for repeat in repeats)
        beside = [f"{median(ratios):.2f}", f"{ratios[0]:.2f} to {ratios[-1]:.2f}"]
        row(
            *(name, who.name, figure(median(repeat[index]["rate"] for repeat in repeats))),
            *(beside if index else [""] * 2),
            *(f"{runner.start_up:.1f}", f"{repeats[-1][index]['megabytes']:,.0f}"),
        )
    if benchmark.default is not None:
        matrix, simulator = map(median, zip(*machine, strict=True))
        work = f"{limits.operations(name) / 1e6:,.0f} MFLOP a step at {matrix / 1e9:.0f} GFLOP/s"
        limit = limits.limit(name, matrix, simulator)
        share = f"{median(repeat[0]['rate'] for repeat in repeats) / limit:.2f}"
        row(
            name,
            f"Upper bound: {work}, simulator {figure(simulator)}",
            figure(limit),
            share,
            *[""] * 3,
        )


def help_seconds() -> float:
    command = [sys.executable, "-c", "from ogive.cli.app import main; main()", "--help"]
    return median(timeit.repeat(lambda: subprocess.check_output(command), number=1, repeat=11))


def figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/speed", description=__doc__)
    parser.add_argument("benchmarks", nargs="*", metavar="BENCHMARK", help=", ".join(BENCHMARKS))
    parser.add_argument(
        "--peers", type=Path, default=DEFAULT_PEERS_DIRECTORY, help="Their environment."
    )
    parser.add_argument("--alone", action="store_true", help="Leave the peers out.")
    parser.add_argument("--default", action="store_true", help="Also time the default preset.")
    parser.add_argument("--against", type=Path, help="Also time this other checkout of Ogive.")
    parser.add_argument("--python", help="Also time Ogive under this other interpreter.")
    parser.add_argument("--repeats", type=int, default=5, help="Timings of each agent.")
    parser.add_argument("--seconds", type=float, default=10, help="About how long each lasts.")
    parser.add_argument(
        "--also", nargs="+", default=[], metavar="KEY=VALUE", help="Also time the presets with it."
    )
    given = parser.parse_args()
    if unknown := set(given.benchmarks) - set(BENCHMARKS):
        parser.error(f"there is no benchmark called {unknown.pop()}")
    row(COLUMNS)
    row(*["---"] * 7)
    for name in given.benchmarks or BENCHMARKS:
        run(name, given)
    print(f"\n`ogive --help` takes {help_seconds():.2f} s.")


main()
