"""Runs a command in a network namespace of its own, and counts its connection attempts.

The namespace has only loopback, which is down. So every attempt, by native code too and a name
lookup included, finds no route, and the kernel counts it.
"""

import re
import shutil
import subprocess
from functools import cache

_UNSHARE = ["unshare", "--map-root-user", "--net"]
_SCRIPT = 'out=$1; shift; "$@"; code=$?; cat /proc/net/snmp* > "$out"; exit $code'


@cache
def can_isolate_network():
    return bool(shutil.which("unshare")) and subprocess.run([*_UNSHARE, "true"]).returncode == 0


def build_isolated_command(command, counters):
    """The command line. It leaves the kernel's counters in the file `counters`."""
    return [*_UNSHARE, "sh", "-c", _SCRIPT, "sh", counters, *command]


def count_connection_attempts(counters):
    text = counters.read_text()
    names, values = (line.split() for line in text.splitlines()[:2])
    ipv6 = re.findall(r"Ip6OutNoRoutes\s+(\d+)", text)
    return sum(map(int, [values[names.index("OutNoRoutes")], *ipv6]))
