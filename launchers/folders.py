"""Claims new run folders. An old run is never overwritten, and a rejected run leaves nothing behind."""

import itertools
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from real_hpc.core.errors import UserError
from real_hpc.core.files import PRIVATE
from real_hpc.core.run_folder import FORMAT, RunFolder, Sweep, SweepPoint, sweep_file
from real_hpc.core.stored import write_record
from real_hpc.launchers.compose import Point
from real_hpc.report.secrets import hide, secrets_of


def remove_entry(entry: Path) -> None:
    if entry.is_dir():
        shutil.rmtree(entry)
    else:
        entry.unlink()


def _claim(path: Path) -> list[Path]:
    """Takes an empty or new folder for a run. Returns the folders that were made, outermost first."""
    made = [folder for folder in (*reversed(path.parents), path) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        if any(path.iterdir()):
            raise FileExistsError
        RunFolder(path).state.mkdir()  # If two launchers race, only one succeeds.
    except FileExistsError:
        has_launched = any(path.glob("inputs/*.arrow")) or any(path.glob("*/inputs/*.arrow"))
        resuming = f", or continue with `real-hpc resume {path}`" if has_launched else ""
        raise UserError(f"{path} is not empty. Choose another run_dir{resuming}") from None
    return made


def _fresh_name(algorithm: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{algorithm}"
    names = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
    paths = (Path("runs", name).absolute() for name in names)
    return next(path for path in paths if not path.exists())


def _hide_secrets_in_labels(points: list[Point]) -> None:
    """Labels appear in folder names, job names and the report. Hydra's subfolder may hold overrides too."""
    labels = [hide(point.label, secrets_of(point.config)) for point in points]
    for number, (point, label) in enumerate(zip(points, labels)):
        is_ambiguous = label != point.label and labels.count(label) > 1
        point.label = f"{label} #{number}" if is_ambiguous else label
        point.folder_name = hide(point.folder_name, secrets_of(point.config))


@contextmanager
def new_folders(points: list[Point]) -> Iterator[tuple[Path, list[RunFolder]]]:
    """Yields the root folder and each point's folder. All of them are removed if the block fails."""
    given = {point.config.run_dir for point in points}
    if len(given) > 1:
        raise UserError("run_dir must be the same for all points of a sweep; each gets a subfolder")
    run_dir = given.pop()
    root = Path(run_dir).expanduser().absolute() if run_dir else _fresh_name(points[0].config.algorithm.name)
    made = _claim(root)
    try:
        folders = [RunFolder(root)]
        if len(points) > 1:
            _hide_secrets_in_labels(points)
            wanted = [point.folder_name or point.label.replace(" ", ",") for point in points]
            names = [re.sub(r"[^\w.=@+,-]+|^\.+$", "_", name)[:100] for name in wanted]
            names = [
                f"{number}-{name}" if names.count(name) > 1 or not name else name
                for number, name in enumerate(names)
            ]
            labels = [point.label or name for point, name in zip(points, names)]
            sweep = Sweep(list(map(SweepPoint, labels, names)))
            write_record(sweep_file(root), sweep, format=FORMAT, mode=PRIVATE)
            folders = [RunFolder(root / name) for name in names]
        for point, folder in zip(points, folders):
            point.config.run_dir = str(folder.path)
            folder.make_parts()
        yield root, folders
    except BaseException:
        for entry in root.iterdir():
            remove_entry(entry)
        for path in reversed(made):
            if not any(path.iterdir()):
                path.rmdir()
        raise
