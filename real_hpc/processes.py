"""Keeps child processes from outliving their parent."""

import contextlib
import ctypes
import os
import signal

# Loaded here, because loading a library between fork and exec can deadlock.
_LIBC = ctypes.CDLL(None)


def die_with_parent(signal_number: int = signal.SIGKILL) -> None:
    """Have Linux signal this process when the thread that started it ends."""
    pr_set_pdeathsig, parent = 1, os.getppid()
    _LIBC.prctl(pr_set_pdeathsig, signal_number)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends."""
    pr_set_child_subreaper = 36
    _LIBC.prctl(pr_set_child_subreaper, 1)


def kill_group(leader: int, signal_number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal_number)
