"""Each kind of training on real SmolLM2, with its curve.

python -m benchmarks.learning DATA_DIR [--only NAME ...] [--runs runs/learning] [--picture curves.svg]

DATA_DIR holds gsm8k_test.jsonl (openai/grade-school-math) and llmbar_natural.json (princeton-nlp/LLMBar).

LLMBar's authors labelled its pairs. The figures are training curves, and not held-out scores.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.common import print_table, run
from real_hpc.core.files import read_lines
from real_hpc.core.run_folder import RunFolder
from real_hpc.report import charts

COMMON = "actor.path=HuggingFaceTB/SmolLM2-135M-Instruct data.chat=true"
PAIRS = """data.path={data}/llmbar_natural.json data.chosen_key=output_1 data.rejected_key=output_2
    data.label_key=label context_length=96 data.overlong=drop batch_size=6 iterations=12"""
RUNS = {
    "grpo": (
        "reward",
        """data.path={data}/gsm8k_test.jsonl reward.function={examples}/rewards.py:brief_with_a_number
        batch_size=2 algorithm.kl_coef=0 generation.max_new_tokens=32 optimizer.lr=2e-5 iterations=12""",
    ),
    "dpo": ("accuracy", PAIRS + " optimizer.lr=1e-5"),
    "reward_model": ("accuracy", PAIRS + " optimizer.lr=5e-5"),
    "sft": ("loss", "data.path={data}/gsm8k_test.jsonl batch_size=2 optimizer.lr=1e-4 iterations=12"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=list(RUNS), choices=list(RUNS))
    parser.add_argument(
        "--runs", type=Path, default=Path("runs/learning"), help="finished runs here are reused"
    )
    parser.add_argument("--picture", type=Path)
    options = parser.parse_args()
    curves = {}
    for name in options.only:
        metric, overrides = RUNS[name]
        folder = RunFolder(options.runs / name)
        if not folder.finished.exists():
            places = {"data": options.data, "examples": Path(__file__).parent.parent / "examples"}
            run(
                folder.path,
                f"algorithm={name}",
                *(word.format(**places) for word in f"{COMMON} {overrides}".split()),
            )
        curves[f"{name}: {metric}"] = [line[metric] for line in read_lines(folder.metrics)]
    print_table(
        ["run", "first three iterations", "last three"],
        [[name, statistics.mean(c[:3]), statistics.mean(c[-3:])] for name, c in curves.items()],
    )
    if options.picture:
        figure = charts.new_figure(2.2)
        for axes, (title, curve) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items()):
            axes.plot(range(1, len(curve) + 1), curve, marker=".")
            axes.set(title=title, xlabel="iteration")
        options.picture.write_text(charts.as_svg(figure))


if __name__ == "__main__":
    main()
