"""Saves each vLLM child its imports: `python forking.py SOCKET PROGRAM LINK MEMORY` has a server fork it.

This process stands for the child: each of the two ends when the other does.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import tempfile
import threading


def serve(path, run):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path)
        listener.listen()
        while True:
            with listener.accept()[0] as client:
                if os.fork() == 0:
                    _become(client, run)


def _become(client, run):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, (output, errors, *descriptors), _, _ = socket.recv_fds(client, 2**17, 4)
    program, folder, environment, network = json.loads(message)
    if not os.path.samefile(network, "/proc/self/ns/net"):  # Each node of the Slurm sandbox has its own.
        with open(network) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.dup2(output, 1)
    os.dup2(errors, 2)
    os.chdir(folder)
    os.environ.update(environment)
    tempfile.tempdir = None
    threading.Thread(target=lambda: (client.recv(1), os._exit(1)), daemon=True).start()
    try:
        run([program, *map(str, descriptors)])
    finally:
        os._exit(1)


def _ask(path, program, *descriptors):
    descriptors = list(map(int, descriptors))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(path)
        message = json.dumps([program, os.getcwd(), dict(os.environ), f"/proc/{os.getpid()}/ns/net"]).encode()
        socket.send_fds(server, [message], [1, 2, *descriptors])
        os.close(descriptors[0])
        with contextlib.suppress(ConnectionError):
            server.recv(1)


if __name__ == "__main__":
    _ask(*sys.argv[1:])
