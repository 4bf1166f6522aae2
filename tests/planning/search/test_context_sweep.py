"""A context sweep says how the layouts change with the length, and what that gains."""

import re

import pytest

from real_hpc.core.files import read_json
from real_hpc.core.run_folder import runs_in
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.report.tables import describe_layout
from tests.support.runs import in_process

SWEEP = """-m context_length=131072,2048,16384 tokens_per_iteration=262144 algorithm=sft model@actor=llama3_8b
    actor.config.max_position_embeddings=131072 cluster=dgx_h100 cluster.nodes=4 plan.seconds=0.1
    run_dir=sweep"""


@pytest.mark.slow
def test_the_table_and_the_report_give_each_length_s_layout_and_its_gain(capsys, tmp_path):
    in_process("plan", *SWEEP.split())
    text = capsys.readouterr().out.partition("Written:")[0]
    assert max(map(len, text.splitlines())) <= 100
    report = (tmp_path / "sweep/report.html").read_text()
    longest, shortest, middle = runs_in(tmp_path / "sweep").values()
    rows = re.findall(r"^ *([\d,]+) +actor_train +0-31 +(.*?) +[\d.]+ +([\d.]+|no fit) +(\S+)", text, re.M)
    assert [row[0] for row in rows] == ["2,048", "16,384", "131,072"]
    for (_, layout, _, _), folder in zip(rows, (shortest, middle, longest)):
        assert describe_layout(PlanDocument.read(folder.plan).plan["actor_train"].layout) in layout
        assert f"<td>{layout}</td>" in report
    # The middle length has fewer sequences than the shortest has replicas, and the longest has only two.
    assert rows[0][3] == "1.00x" and rows[2][2] == "no fit"
    assert rows[1][1].startswith("*") and "cp=" in rows[2][1]
    kept = read_json(middle.kept_layouts)
    assert kept["kept_seconds"] > 1.3 * kept["seconds"]
    assert rows[1][3] == f"{kept['kept_seconds'] / kept['seconds']:.2f}x"
