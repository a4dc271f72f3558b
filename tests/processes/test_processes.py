import socket
import sys

import psutil
import pytest

from arbor.processes.process import Process
from arbor.processes.sites import LOOPBACK, free_port
from tests.servers import eventually, is_gone

LEAVE_AN_ORPHAN = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "120"], start_new_session=True).pid, flush=True)
time.sleep(float(sys.argv[1]))
sys.exit("the real cause")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets the guard adopt orphans")
def test_descendants_of_a_child_that_exits_are_ended_and_its_last_words_kept(tmp_path):
    process = Process("child", [sys.executable, "-c", LEAVE_AN_ORPHAN, "0"], tmp_path)
    error = str(process.ended.result(timeout=60))
    assert error.startswith("the child exited with status 1")
    assert error.endswith("the real cause")
    assert not psutil.pid_exists(int(process.log.read_text().split()[0]))


def test_a_child_that_ignores_sigterm_is_killed_with_its_descendants(tmp_path):
    process = Process("child", [sys.executable, "-c", LEAVE_AN_ORPHAN, "120"], tmp_path, grace=0.1)
    orphan = psutil.Process(int(eventually(process.log.read_text)))
    process.terminate()
    assert "SIGKILL" in str(process.ended.result(timeout=60))
    assert is_gone(orphan)


def test_a_command_that_does_not_exist_is_named(tmp_path):
    assert "no-such-program" in str(Process("child", ["no-such-program"], tmp_path).ended.result(timeout=60))


def test_a_childs_port_is_free_and_one_that_no_connection_or_other_child_is_given():
    with socket.create_server((LOOPBACK, first := free_port())):
        ports = [free_port() for _ in range(13_000)]
    assert first not in ports
    assert len(set(ports[:1000])) == 1000
    assert max(ports) < 32_768  # Where Linux's ephemeral ports begin.
