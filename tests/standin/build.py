"""Builds the stand-in for this interpreter's torch, if need be, and prints the folder that holds it."""

import fcntl
import hashlib
import importlib.metadata
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-Wall", "-Wno-deprecated-declarations"]


def build(target: Path, sources: list[Path], arguments: list[str | Path]) -> None:
    inputs = [*sources, *HERE.glob("driver/*.h"), Path(__file__)]
    if target.exists() and all(path.stat().st_mtime < target.stat().st_mtime for path in inputs):
        return
    # Running processes keep the old file, so it is replaced and not overwritten.
    partial = target.with_suffix(".partial")
    if subprocess.run(["g++", *FLAGS, *sources, *arguments, "-o", partial]).returncode:
        sys.exit(f"could not build {target.name}")
    partial.replace(target)


def main() -> None:
    torch = importlib.metadata.distribution("torch")
    site = Path(str(torch.locate_file("")))
    if not (site / "nvidia/cu13/include").is_dir():
        sys.exit(f"the stand-in needs a CUDA 13 build of torch, but {sys.executable} has {torch.version}")
    identity = hashlib.sha256(bytes(site)).hexdigest()[:8]
    folder = HERE.parents[1] / "build" / "standin" / f"torch-{torch.version}-{identity}"
    folder.mkdir(parents=True, exist_ok=True)

    # CUDA's runtime wheel lacks the crt/ headers, which Triton's wheel has.
    headers = [
        "torch/include",
        "nvidia/cu13/include",
        "nvidia/nccl/include",
        "triton/backends/nvidia/include",
    ]
    compiling = ["-c", *(f"-isystem{site / path}" for path in headers)]
    objects = {
        source: folder / f"{source.stem}.o" for source in [HERE / "values.cpp", *HERE.glob("driver/*.cpp")]
    }
    with open(folder / "lock", "w") as lock, ThreadPoolExecutor(2) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        list(pool.map(lambda source: build(objects[source], [source], compiling), objects))
        values, *driver = objects.values()
        build(folder / "libcuda.so.1", driver, ["-shared", "-Wl,-soname,libcuda.so.1"])
        if not (nvml := folder / "libnvidia-ml.so.1").exists():
            nvml.symlink_to("libcuda.so.1")
        libraries = [f"-L{site}/torch/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
        build(folder / "values.so", [values], ["-shared", *libraries])
    print(folder)


if __name__ == "__main__":
    main()
