import subprocess
import sys
import warnings

import jaxdet


def test_help_lists_commands_without_importing_jax():
    command = [sys.executable, "-X", "importtime", "-c", "from jaxdet.cli.app import main; main(['--help'])"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert {"sweep", "check", "eval"} <= set(result.stdout.split())
    assert not {"jax", "flax", "PIL", "matplotlib", "hashlib", "socket"} & set(result.stderr.split())


def test_main_prints_warning_and_error_as_one_escaped_line_each(run_command, monkeypatch):
    long_text = "x" * 200

    def open_image(_path):
        warnings.warn("[red]odd[/red] :smile:", jaxdet.DataWarning, stacklevel=1)
        raise OSError(f"bad\n\x1b[2J{long_text}")

    monkeypatch.setattr(jaxdet, "open_image", open_image)
    output = run_command("sweep", "a.png", "--label", "cat", status=1)
    assert output.stdout == ""
    assert output.stderr == f"warning: [red]odd[/red] :smile:\nerror: bad\\n\\x1b[2J{long_text}\n"
