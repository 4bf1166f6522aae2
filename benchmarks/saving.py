"""How long a save holds training up, on a disk whose writes the kernel slows down.

python -m benchmarks.saving [--megabytes-per-second 20]      (needs root and cgroup v1)

It compares iterations before and after the saves, so it needs a machine whose speed does not drift.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import print_table, run
from real_hpc.core.files import read_json, read_lines

EVERY = 20
SAVES = 2
JOB = f"""algorithm=sft model@actor=tiny actor.config.hidden_size=512 actor.config.intermediate_size=2048
    actor.config.num_hidden_layers=4 data=synthetic batch_size=8 context_length=256 plan=symmetric
    cluster.devices_per_node=2 checkpoint.every={EVERY} iterations={EVERY * (SAVES + 1)}"""


@contextlib.contextmanager
def slow_disk(scratch: Path, bytes_per_second: int) -> Iterator[Path]:
    image = scratch / "image"
    disk = scratch / "disk"
    groups = Path("/sys/fs/cgroup/blkio")
    group = groups / f"real-hpc-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        disk.mkdir()
        subprocess.run(["mkfs.ext4", "-q", image, "2G"], check=True, stdout=subprocess.DEVNULL)
        subprocess.run(["mount", "-o", "loop", image, disk], check=True)
        stack.callback(lambda: subprocess.run(["umount", disk]))
        group.mkdir()
        stack.callback(group.rmdir)
        device = disk.stat().st_dev
        limit = f"{os.major(device)}:{os.minor(device)} {bytes_per_second}"
        (group / "blkio.throttle.write_bps_device").write_text(limit)
        (group / "cgroup.procs").write_text(str(os.getpid()))
        stack.callback((groups / "cgroup.procs").write_text, str(os.getpid()))
        yield disk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes-per-second", type=int, default=20)
    rate = parser.parse_args().megabytes_per_second * 10**6
    with tempfile.TemporaryDirectory() as scratch, slow_disk(Path(scratch), rate) as disk:
        folder = run(disk / "run", *JOB.split())
        seconds = [line["seconds"] for line in read_lines(folder.metrics)]
        size = sum(path.stat().st_size for path in folder.saved_checkpoints()[-1].iterdir())
        write_seconds = read_json(folder.timings)["save_seconds"]
    # The iterations before the first save give the usual time. All later excess is blamed on the saves.
    usual = statistics.mean(seconds[2:EVERY])
    held_up = sum(each - usual for each in seconds[EVERY:]) / SAVES
    print_table(
        ["checkpoint, MB", "iteration, s", "write, s", "training held up, s", "share"],
        [[size / 1e6, usual, write_seconds, held_up, held_up / write_seconds]],
    )


if __name__ == "__main__":
    main()
