"""Runs scripts in forks of a process that has imported diffusers.

`forked.py SOCKET` is that process. `forked.py SOCKET SCRIPT ARGS...` stands for `python SCRIPT ARGS...`: the fork
gets its environment, standard streams and handler's pipes, gives it an exit code, and dies with it.
"""

import fcntl
import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
from typing import NoReturn


def ask(link: socket.socket, argv: list[str]) -> NoReturn:
    fds = range(5 if "LOCKSTEP_HANDLER" in os.environ else 3)
    socket.send_fds(link, [json.dumps([argv, dict(os.environ)]).encode()], fds)
    sys.exit(0 if link.recv(1) else 1)


def run(link: socket.socket) -> NoReturn:
    def follow() -> None:
        link.recv(1)
        os._exit(1)

    try:
        link = socket.socket(fileno=fcntl.fcntl(link, fcntl.F_DUPFD, 5))  # out of the way of the five
        message, fds, _, _ = socket.recv_fds(link, 1 << 20, 5)
        for number, fd in enumerate([fcntl.fcntl(fd, fcntl.F_DUPFD, 5) for fd in fds]):
            os.dup2(fd, number)
        sys.argv, environment = json.loads(message)
        os.environ.update(environment)
        threading.Thread(target=follow).start()
        runpy.run_path(sys.argv[0], run_name="__main__")
        link.send(b"0")
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    os._exit(0)


def main() -> None:
    address, link = "\0" + sys.argv[1], socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if sys.argv[2:]:
        link.connect(address)
        ask(link, sys.argv[2:])
    os.dup(0)  # the socket is at 3, and no import may keep a file at 4
    from diffusers import WanPipeline  # noqa: F401

    link.bind(address)
    link.listen()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("listening", file=sys.stderr, flush=True)
    while True:
        with link.accept()[0] as client:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                run(client)


if __name__ == "__main__":
    main()
