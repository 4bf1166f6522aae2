"""Renders the sbatch scripts from `sbatch_templates/` and a site's own templates."""

import hashlib
import re
import shlex
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from real_hpc.config import ClusterConfig, Config
from real_hpc.errors import UserError
from real_hpc.run_folder import RunFolder

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def _for_shell(value: Any) -> Markup:
    """Quote a value as one shell word on one line, so that it is harmless in a comment too.

    Jinja marks what it has already rendered, such as `super()`, as Markup, which passes unchanged.
    """
    if isinstance(value, Markup):
        return value
    if not _CONTROL.search(text := str(value)):
        return Markup(shlex.quote(text))
    return Markup("$'" + re.sub(r"[\x00-\x1f\x7f'\\]", lambda match: f"\\x{ord(match[0]):02x}", text) + "'")


def _for_directive(value: Any) -> Markup:
    """sbatch reads quotes and backslashes, expands nothing, and has no way to write a line break."""
    text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(value))
    return Markup(
        text if re.fullmatch(r"[\w%@+=:,./-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    )


def render(template: str, template_dir: str | None, **values: Any) -> str:
    ours = jinja2.FileSystemLoader(str(files("real_hpc.sbatch_templates")))
    loaders: list[jinja2.BaseLoader] = [ours, jinja2.PrefixLoader({"real_hpc": ours})]
    if template_dir:
        known = [name for name in ours.list_templates() if name.endswith(".j2")]
        if not any(Path(template_dir, name).is_file() for name in known):
            raise UserError(f"cluster.template_dir={template_dir} contains none of {', '.join(known)}")
        loaders.insert(0, jinja2.FileSystemLoader(template_dir, encoding="utf-8-sig"))
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        finalize=_for_shell,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"directive": _for_directive, "raw": Markup}
    try:
        return environment.get_template(template).render(values)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{error.filename}, line {error.lineno}: {error.message}") from None
    except jinja2.TemplateError as error:
        raise UserError(
            f"rendering {template} from cluster.template_dir: {type(error).__name__}: {error}"
        ) from None
    except RecursionError:
        raise UserError(
            'a template extends itself; to extend ours, write {% extends "real_hpc/NAME" %}'
        ) from None


def stage_setting(cluster: ClusterConfig, stage: str, name: str) -> Any:
    own = getattr(getattr(cluster, stage), name)
    if own is not None:
        return own
    if stage == "search" and name in ("partition", "constraint", "gpu_request"):
        return (cluster.cpu_partition or cluster.partition) if name == "partition" else None
    return getattr(cluster, name)


def host_memory_gb(cluster: ClusterConfig, stage: str) -> int:
    """A site's default, often 1 GB per core, is too little to import torch and load a model."""
    if (own := getattr(cluster, stage).memory_gb) is not None:
        return own
    if stage == "search":
        return 4
    per_rank = 16 if cluster.device == "cuda" else cluster.device_memory_gb or 8
    return int(-(-per_rank * cluster.node_size // 1))


def job_name(folder: RunFolder, stage: str) -> str:
    """Slurm reuses job ids, so a name ties a job to its folder."""
    return f"real-hpc-{stage}-{hashlib.sha256(str(folder.path.resolve()).encode()).hexdigest()[:8]}"


def _resources(config: Config, stage: str, nodes: int) -> dict[str, Any]:
    cluster, own = config.cluster, getattr(config.cluster, stage)
    ranks = 1 if stage == "search" else cluster.node_size
    default_minutes = {
        "profile": 20,
        "search": 10 + int(config.plan.seconds // 60),
        "execute": cluster.time_minutes,
    }
    default_cpus = cluster.execute.cpus_per_task or 1
    options = {
        name: value
        for name in ("partition", "account", "qos", "constraint")
        if (value := stage_setting(cluster, stage, name))
    }
    options |= {"nodes": nodes, "ntasks-per-node": ranks, "cpus-per-task": own.cpus_per_task or default_cpus}
    options |= {
        "mem": f"{host_memory_gb(cluster, stage)}G",
        "time": own.time_minutes or default_minutes[stage],
    }
    # Ranks pick their GPU by local rank, so each must see all of its node's. That rules out --gpus-per-task.
    style = stage_setting(cluster, stage, "gpu_request")
    kind = f"{cluster.gpu_type}:" if cluster.gpu_type else ""
    requests = {
        "gres": f"gpu:{kind}{ranks}",
        "gpus-per-node": f"{kind}{ranks}",
        "gpus": f"{kind}{nodes * ranks}",
    }
    if style in requests and (cluster.device == "cuda" or own.gpu_request):
        options[style] = requests[style]
    return options


def render_stage(
    config: Config, folder: RunFolder, work_dir: str, stage: str, nodes: int, tasks: int = 1, **extra: Any
) -> str:
    """`stage` may also be `doctor`, which requests the execute stage's resources for a short time."""
    cluster = config.cluster
    like = "execute" if stage == "doctor" else stage
    if _CONTROL.search(str(folder.path)) or "\\" in str(folder.path):
        raise UserError(
            "Slurm cannot write logs to a path with a line break or a backslash; choose another run_dir"
        )
    logs = str(folder.logs).replace("%", "%%") + f"/{stage}-" + ("%A_%a" if stage == "profile" else "%j")
    directives: dict[str, Any] = {"job-name": job_name(folder, stage), **_resources(config, like, nodes)}
    directives |= {"output": f"{logs}.log", "open-mode": "append", "kill-on-invalid-dep": "yes"}
    if stage == "profile":
        directives["array"] = f"0-{tasks - 1}"
    elif stage == "execute":
        directives |= {
            "requeue": None,
            "signal": f"USR2@{min(cluster.signal_seconds, directives['time'] * 10)}",
        }
    elif stage == "doctor":
        directives["time"] = min(directives["time"], 10)
    for option, value in getattr(cluster, like).directives.items():
        if not re.fullmatch(r"[a-z][a-z-]*", option):
            raise UserError(f"cluster.{like}.directives: {option!r} is not the long name of an sbatch option")
        directives[option] = value or None
    ranks, cpus = directives["ntasks-per-node"], directives["cpus-per-task"]
    srun_options = [
        f"--nodes={nodes}",
        f"--ntasks={nodes * int(ranks)}",
        f"--ntasks-per-node={ranks}",
        f"--cpus-per-task={cpus}",
    ]
    srun_options += [
        "--distribution=block",
        "--kill-on-bad-exit=1",
        "--export=ALL",
        "--open-mode=append",
        f"--output={logs}-%t.log",
    ]
    environment = {
        "OMP_NUM_THREADS": cpus,
        "HF_HUB_OFFLINE": 1,
        "TRANSFORMERS_VERBOSITY": "error",
        "PYTHONUNBUFFERED": 1,
    }
    return render(
        f"{stage}.sbatch.j2",
        cluster.template_dir,
        stage=stage,
        directives=directives,
        srun_options=srun_options,
        environment=environment | cluster.environment,
        python=cluster.python or sys.executable,
        work_dir=work_dir,
        run_dir=folder.path,
        requeue_file=folder.requeue,
        cluster=cluster,
        site=cluster.site,
        **extra,
    )
