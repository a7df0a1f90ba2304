import json

import pytest

from dsbo_jax.experiments.cli import main


@pytest.fixture
def run_application(tmp_path, capsys):
    """Return a function that calls `dsbo run`, writing to `tmp_path`, and parses its JSON."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["run", *map(str, arguments), "--out", str(tmp_path), "--json"])
        assert not exit_info.value.code
        return json.loads(capsys.readouterr().out)

    return run_command
