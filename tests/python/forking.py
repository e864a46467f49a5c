"""Running part of a test in the child of a fork."""

import os
import signal
import traceback
import warnings


def in_child(work):
    """The child's exit status: 0 if `work` returned, or minus the signal that ended it. A hang is SIGALRM."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child != 0:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        work()
        os._exit(0)
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(1)
