"""Runs `langcbm` in forks of one warm process, so that a test can afford to kill it many times."""

import json
import os
import resource
import signal
import subprocess
import sys
from itertools import count

_FILE_CHANGE_EVENTS = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "sqlite3.connect"}


_CRASH_MARK = b"raise signal "
# If REMAINING_CRASHES_FILE is set, the number in that file limits the crashes.
_SITECUSTOMIZE = f"""
import os, pathlib, resource, signal, PIL.Image

def open_or_crash(file, *arguments, open_image=PIL.Image.open, **options):
    _, is_marked, number = getattr(file, "getvalue", bytes)().partition({_CRASH_MARK})
    if is_marked and (counter := os.environ.get("REMAINING_CRASHES_FILE")):
        is_marked = (remaining := int(pathlib.Path(counter).read_text())) > 0
        pathlib.Path(counter).write_text(str(remaining - 1))
    if is_marked:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(int(number))
    return open_image(file, *arguments, **options)

PIL.Image.open = open_or_crash
"""


def install_crashing_decoder(directory):
    """Return the environment in which decoding a marked image ends the process."""
    (directory / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    paths = filter(None, [str(directory), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}


def mark_as_crashing(image, signal_number):
    """The PNG stays valid, since a decoder ignores bytes after its end."""
    image.write_bytes(image.read_bytes() + _CRASH_MARK + b"%d" % signal_number)


class Forks:
    def __init__(self, environment):
        pipe = subprocess.PIPE
        command = [sys.executable, "-P", "-B", __file__]
        full_environment = os.environ | environment | {"LANGCBM_VLM_CONCURRENCY": "2"}
        self._parent = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, env=full_environment
        )

    def start(self, arguments, *, die_at=None, file_limit=None):
        """With `die_at`, the fork is killed just before its file system change of that number."""
        self._pid = self._send_request([list(map(str, arguments)), die_at, file_limit])

    def kill(self):
        os.kill(self._pid, signal.SIGKILL)  # not reaped until `wait`, so the pid cannot be reused

    def wait(self):
        return self._send_request("wait")

    def close(self):
        self._parent.communicate()

    def _send_request(self, message):
        print(json.dumps(message), file=self._parent.stdin, flush=True)
        return int(self._parent.stdout.readline())


def _run_command(arguments, die_at, file_limit):
    change_numbers = count(1)

    def kill_at_change(event, details):
        is_write = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in _FILE_CHANGE_EVENTS) and next(change_numbers) == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    sys.addaudithook(kill_at_change)
    sys.argv, code = ["langcbm", *arguments], 99
    try:
        cli.main()
    except SystemExit as exit_info:
        code = exit_info.code
    finally:
        os._exit(code)


if __name__ == "__main__":
    sys.modules["highdicom"] = None  # as in the base install, which must score and write FHIR
    import langcbm.deploy.batch.run
    import langcbm.deploy.clinical.fhir
    import langcbm.vlm.backends.remote  # noqa: F401
    from langcbm import cli

    while request := sys.stdin.readline():
        if not (pid := os.fork()):
            _run_command(*json.loads(request))
        print(pid, flush=True)
        sys.stdin.readline()
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
