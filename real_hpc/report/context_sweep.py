"""How the plans of a context sweep change with the length, and what that gains."""

from pathlib import Path

from real_hpc.core.stored import read_record
from real_hpc.planning.plans.kept_layouts import KeptLayouts, length_series
from real_hpc.report.tables import Table, layout_table

NOTE = (
    "A * marks a layout that differs from the one at the length before. The kept time is that of the "
    "shortest length's layouts, with the micro-batches, caches, recomputation and offload that suit the "
    "longer length best. Both are simulated seconds per iteration."
)


def layout_tables(root: Path) -> dict[str, Table]:
    """A table for each set of points that differ only in their context, under their other overrides."""
    tables = {}
    for others, points in length_series(root).items():
        files = {length: folder.kept_layouts for length, folder in points.items()}
        records = {length: read_record(KeptLayouts, file) for length, file in files.items() if file.exists()}
        if len(records) > 1:
            tables[others] = layout_table(records)
    return tables
