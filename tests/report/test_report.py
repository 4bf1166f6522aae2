"""report.html in a real browser, and the trace."""

import html
import json
import os
import random
import re
import shutil
import subprocess
from unittest.mock import patch

import numpy as np
import pytest

from real_hpc.core.files import append_lines, read_json
from real_hpc.core.run_folder import RunFolder
from real_hpc.report import curves
from real_hpc.report.html import write_reports
from tests.support.runs import in_process, prepare, run, tiny

HOSTILE = (
    "</td><script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\"> {{ 7*7 }} $x$"
)


def page_in_chromium(path):
    browser = shutil.which("chromium")
    if browser is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    command = [browser, *options, f"--user-data-dir={os.getcwd()}/browser", "--dump-dom", path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=100).stdout


@pytest.mark.slow
def test_a_run_s_report_shows_everything_and_keeps_text_as_text(assets, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": HOSTILE}))
    folder = run(tmp_path / "run", [*tiny(assets), "data.path=rows.jsonl"], ranks=2)
    in_process("report", folder.path)
    page = page_in_chromium(folder.report)
    assert "<title>run · real-hpc</title>" in page and "<script" not in page and "<img" not in page
    assert html.escape(HOSTILE, quote=False) in page
    assert page.count("<svg") == 4 and "Measured, iteration 3" in page

    slices = [event for event in read_json(folder.trace)["traceEvents"] if event["ph"] == "X"]
    assert len(slices) == 3 * 6 and all(event["dur"] > 0 and event["ts"] >= 0 for event in slices)


@pytest.mark.slow
def test_a_report_stays_small_at_1024_devices_and_10000_iterations():
    in_process(
        "plan",
        "model@actor=llama3_70b",
        "cluster=dgx_h100",
        "cluster.nodes=128",
        "batch_size=4096",
        "plan=verl",
        "run_dir=run",
    )
    folder = RunFolder("run")
    steps, numbers = read_json(folder.plan)["estimate"]["timeline"], range(1, 10_001)
    append_lines(
        folder.metrics,
        [{"iteration": n, "seconds": 9, "reward": n % 17, "kl": n % 5, "loss": 1 / n} for n in numbers],
    )
    append_lines(folder.timeline, [{"iteration": n, "steps": steps} for n in numbers])
    append_lines(
        folder.samples,
        [
            {"iteration": n // 8, "prompt": "p" * 5000 * (n < 8), "response": "r", "reward": 1}
            for n in range(80_000)
        ],
    )
    in_process("report", "run")
    assert folder.report.stat().st_size < 400_000
    page = page_in_chromium(folder.report)
    assert all(
        words in page
        for words in ("Estimated (simulated)", "Measured, iteration 10000", "heuristic", "usable limit")
    )


# The report's policy forbids scripts, so a copy without it gets this one. It clicks as a reader would.
CLICKS = """<script>
const seen = {};
for (const id of %s) {
    document.querySelector(`label[for="${id}"]`).click();
    seen[id] = [...document.querySelectorAll(".sample")]
        .filter(sample => sample.offsetHeight)
        .sort((a, b) => a.offsetTop - b.offsetTop)
        .map(sample => sample.querySelector("p").textContent)
        .map(facts => facts.match(/reward (\\S+).*iteration (\\d+)/).slice(1));
}
document.documentElement.textContent = JSON.stringify([seen, document.title]);
</script>"""


def write_long_run(folder, iterations):
    """Many metrics and sources, and texts whose every character takes several bytes in a page."""
    chance = random.Random(0)
    names = ["reward", *curves._PLOTTED, *(f"reward/part{at}" for at in range(12))]
    names += [f"data_source/s{at}/{name}" for at in range(12) for name in ("reward", "prompts")]
    numbers = range(1, iterations + 1)
    lines = [{"iteration": n, "seconds": 9} | {name: chance.random() for name in names} for n in numbers]
    append_lines(folder.metrics, lines)
    is_read = {1 + round(at * (iterations - 1) / 39) for at in range(40)}
    samples = []
    for n in numbers:
        text = HOSTILE + "<😀'" * 300 if n in is_read else ""
        sample = {"iteration": n, "prompt": text, "response": text, "data_source": HOSTILE, "row": 3}
        rewards = [at % 4 / 2 for at in range(24 if n in is_read else 1)]
        samples += [sample | {"reward": each, "scores": {"<f>": None}} for each in rewards]
    append_lines(folder.samples, samples)


@pytest.mark.slow
def test_samples_are_browsed_by_iteration_and_reward_and_5000_iterations_take_under_5_mb(assets, tmp_path):
    folder = prepare(tmp_path / "run", tiny(assets))
    write_long_run(folder, 5000)
    page = write_reports(folder.path).read_text()
    assert folder.report.stat().st_size < 5_000_000
    assert all(words in page for words in (">grad_norm<", "reward by source", "[…]", "default-src 'none'"))

    clicks = ["reward-all", "order-lowest", "iteration-1", "reward-0", "iteration-all"]
    copy = tmp_path / "copy.html"
    copy.write_text(re.sub("<meta http-equiv.*", "", page) + CLICKS % json.dumps(clicks))
    seen, title = json.loads(re.search(r"\[.*\]", page_in_chromium(copy))[0])
    falling = [str(reward) for reward in (1.5, 1, 0.5, 0) for _ in range(4)]
    assert seen["reward-all"] == [[reward, "5000"] for reward in falling]
    assert seen["order-lowest"] == seen["reward-all"][::-1]
    assert seen["iteration-1"] == [[reward, "1"] for reward in falling[::-1]]
    assert seen["reward-0"] == [["1.5", "1"]] * 4
    assert {reward for reward, _ in seen["iteration-all"]} == {"1.5"}
    assert len({iteration for _, iteration in seen["iteration-all"]}) == 40
    assert title == "run · real-hpc"


def test_smoothing_removes_noise_without_a_lag_and_stays_within_a_stage():
    trend = np.concatenate([np.linspace(0, 1, 200), np.full(200, 50)])
    lines = [{"iteration": at + 1, "reward": value + (-1) ** at} for at, value in enumerate(trend)]
    with patch.object(curves, "as_svg", lambda figure: figure):
        [axes] = curves.run_chart(curves.history_of(lines, [], [200])).axes
    raw, smoothed = (line.get_ydata() for line in axes.lines[:2])
    assert np.abs(raw - trend).min() > 0.99 and np.abs(smoothed - trend).max() < 0.13


def test_no_legend_covers_a_curve_and_a_sweep_overlays_its_points():
    names = ["reward", "reward/format", "entropy", "seconds", *(f"seconds/call_{at}" for at in range(7))]
    lines = [dict.fromkeys(names, at % 3) | {"iteration": at} for at in range(1, 9)]
    history = curves.history_of(lines, [{"iteration": 0, "reward": 1, "pass@1": 0.5, "pass@2": 0.7}], [4])
    with patch.object(curves, "as_svg", lambda figure: figure):
        single = curves.run_chart(history)
        sweep = curves.sweep_curves_chart({f"seed={at}": history for at in range(12)})
    for figure in (single, sweep):
        figure.draw_without_rendering()
        legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
        boxes = [legend.get_window_extent() for legend in legends]
        assert boxes and not any(box.overlaps(axes.bbox) for box in boxes for axes in figure.axes)
    drawn = {axes.get_title("left"): len(axes.lines) for axes in sweep.axes}
    assert drawn == dict.fromkeys(("reward", "held-out reward", "entropy"), 12 + 1)  # One marks the stage.
