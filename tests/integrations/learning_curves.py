"""`make learning-curves`: runs each example on five seeds, and draws docs/examples.md's curves."""

import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SEEDS = range(5)
#: By example: the x axis, the label of the y axis, and the lines.
PLOTS = {
    "apex_cartpole": ("updates", "greedy mean return", ["return"]),
    "erl_pendulum": ("generation", "mean return", ["ddpg", "population"]),
    "recurrent_recall": ("updates", "correct answers", ["recurrent", "one-step"]),
    "async_grpo": ("updates", "mean reward", ["reward"]),
}


def run_example(name, *arguments):
    """The finished process, and each of its progress lines as a dict."""
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    progress = [
        {key: float(value) for key, value in re.findall(r"([a-z-]+) +(-?[\d.]+)", line)}
        for line in process.stdout.splitlines()
        if line.startswith("seconds")
    ]
    return process, progress


def draw(name, runs):
    from matplotlib import pyplot, ticker

    x, label, lines = PLOTS[name]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(5.5, 2.4), layout="constrained")
    for colour, line in zip(("#1f6fb2", "#d9822b"), lines, strict=False):
        for run in runs:
            points = [row[x] for row in run], [row[line] for row in run]
            axes.plot(*points, color=colour, lw=1, alpha=0.75, marker="o", markevery=[-1], ms=3)
        axes.lines[-1].set_label(line)
    axes.set(xlabel=x, ylabel=label)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    if len(lines) > 1:
        axes.legend(frameon=False)
    path = ROOT / "docs" / "images" / f"{name}.svg"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))


def main():
    for name in sys.argv[1:] or PLOTS:
        runs = []
        for seed in SEEDS:
            started = time.monotonic()
            process, progress = run_example(name, "--seed", seed)
            if process.returncode:
                sys.exit(f"{name} failed on seed {seed}:\n{process.stdout}{process.stderr}")
            verdict = process.stdout.splitlines()[-1]
            print(f"{name}, seed {seed}, {time.monotonic() - started:.0f} s: {verdict}", flush=True)
            runs.append(progress)
        draw(name, runs)


if __name__ == "__main__":
    main()
