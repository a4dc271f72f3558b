"""The command line, and servers that belong to a script."""

import subprocess
import sys

import httpx
import psutil
import pytest

import arbor
from tests.servers import eventually, is_gone


def arbor_command(*arguments, cwd=None):
    command = [sys.executable, "-m", "arbor.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=cwd)


def test_importing_arbor_and_asking_for_help_load_no_torch():
    program = "from arbor import *; from arbor.cli import app; import sys\n"
    program += (
        "app(['--help'], standalone_mode=False); assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    assert "serve" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_a_server_that_has_read_a_model_and_trained_it_has_loaded_no_torch(server):
    libraries = [mapped.path for mapped in server.process.memory_maps()]
    assert any("tokenizers" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)


def test_a_wrong_config_key_is_named_before_anything_starts(tmp_path):
    (tmp_path / "arbor.yaml").write_text("training:\n  gpus: 2\n")
    result = arbor_command("serve", "--arbor-config", "arbor.yaml", "--storage", "storage", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (
        1,
        "Error: config file arbor.yaml: training.gpus: unknown key (did you mean gpu_ids?)\n",
    )
    assert not (tmp_path / "storage").exists()


def test_a_port_in_use_and_an_open_address_are_refused(server, tmp_path):
    assert "already in use" in arbor_command("serve", "--port", server.port, "--storage", tmp_path).stderr
    assert (
        "allow_unauthenticated" in arbor_command("serve", "--host", "0.0.0.0", "--storage", tmp_path).stderr
    )


def test_init_reports_why_the_server_did_not_start(server):
    with pytest.raises(arbor.ArborError, match=r"another Arbor server is using the storage .* it is at http"):
        arbor.init(storage_path=server.storage)


def test_init_needs_no_config_and_shutdown_ends_everything(tmp_path, llama):
    others = set(psutil.Process().children(recursive=True))
    try:
        info = arbor.init(storage_path=tmp_path)
        assert arbor.init(storage_path=tmp_path) == info
        assert info["base_url"] == f"http://127.0.0.1:{info['port']}/v1/"
        assert len(arbor.Client(info["base_url"].rstrip("/")).sample(llama, "hello", n=2, max_tokens=2)) == 2
        started = set(psutil.Process().children(recursive=True)) - others
    finally:
        arbor.shutdown()
    assert len(started) == 4 + (sys.platform == "linux")  # Two guards, the server, a worker, the fork server.
    assert all(map(is_gone, started))
    with pytest.raises(httpx.ConnectError):
        httpx.get(info["base_url"])


def test_the_server_ends_when_its_script_is_killed(tmp_path):
    program = f"import arbor; arbor.init(storage_path={str(tmp_path)!r}); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as script:
        script.stdout.readline()
        descendants = psutil.Process(script.pid).children(recursive=True)
        script.kill()
    assert descendants
    eventually(lambda: all(map(is_gone, descendants)), seconds=15)


def test_doctor_says_what_would_be_used_and_what_is_missing(tmp_path):
    (tmp_path / "arbor.yaml").write_text("device: cpu\ntraining: {processes: 2}")
    report = arbor_command("doctor", "--arbor-config", tmp_path / "arbor.yaml").stdout
    assert all(line in report for line in ("Engine: builtin", "Trainer: 2 rank(s), CPU", "torch 2."))
    (tmp_path / "arbor.yaml").write_text("inference: {engine: sglang, command: /no/python -m sglang}")
    result = arbor_command("doctor", "--arbor-config", tmp_path / "arbor.yaml")
    assert result.returncode == 1
    assert "inference.command: /no/python" in result.stderr
