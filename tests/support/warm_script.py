"""Runs a script in a process of the pool as `python` would, so that neither of its two ranks waits for imports.

The second rank is forked before the script begins, and stands in for the process that rank 0 asks to start.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys

from .pool import set_up_fastnlp


def run(arguments, folder, environment, log):
    os.environ.update(environment)
    os.setsid()
    os.chdir(folder)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True)
    del os.environ["FASTNLP_LAUNCH_TIME"]
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if pid := os.fork():
        _give_out(pid, sender)
    else:
        sender.close()
        try:
            os.environ.update(receiver.recv())
        except EOFError:  # the script needed no second rank
            os._exit(0)
    set_up_fastnlp()
    os._exit(_as_main(arguments))


def _give_out(pid, sender):
    class Spare(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            if command[0] == sys.executable:
                sender.send(options["env"])
                sender.close()

        def _execute_child(self, command, *args):
            if command[0] != sys.executable:
                return super()._execute_child(command, *args)
            self.pid, self._child_created = pid, True

    subprocess.Popen = Spare


def _as_main(arguments):
    """Returns the exit code."""
    is_module, code = arguments[0] == "-m", 0
    sys.argv = arguments[is_module:]
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        code = error.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    atexit._run_exitfuncs()
    return code
