"""Several machines on one."""

import os
import shutil
import socket
import subprocess

import pytest


@pytest.fixture
def machines():
    """Two network namespaces, joined by a cable."""
    names = [f"autotest{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], check=False).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True, timeout=30)

    try:
        ip(f"netns add {names[1]}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev cable")
            if socket.has_dualstack_ipv6():
                ip(f"-n {name} address add fd77::{number}/64 dev cable nodad")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False, timeout=30)
