"""Stands in for `python`: the server runs the program, and this process ends as that one does.

Usage: client.py SOCKET (-m MODULE | SCRIPT) [ARGUMENT ...]
"""

import json
import os
import signal
import socket
import sys

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)

files = [0, 1, 2]
if "PMI_FD" in os.environ:  # a rank's connection to mpiexec
    files.append(int(os.environ["PMI_FD"]))
connection = socket.socket(socket.AF_UNIX)
connection.connect(sys.argv[1])
socket.send_fds(connection, [b"."], [os.open("/proc/self/ns/net", os.O_RDONLY), *files])
request = {"arguments": sys.argv[2:], "folder": os.getcwd(), "env": dict(os.environ), "files": files}
connection.sendall(f"{json.dumps(request)}\n".encode())
for number in FORWARDED:
    signal.signal(number, lambda received, _: connection.sendall(b"%d\n" % received))

answer = connection.makefile().readline()
if not answer:
    sys.exit("the fork server ended before the program did")
status = int(answer)
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
sys.exit(status)
