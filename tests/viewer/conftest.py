import json
from dataclasses import dataclass

import pytest

from graphsplit.viewer.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        """The lines, with single spaces."""
        return [" ".join(line.split()) for line in self.out.splitlines()]

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def view(capsys, monkeypatch):
    """Runs `graphsplit view`, and checks its exit status."""
    for name in ("COLUMNS", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, status=0):
        result = Result(main(["view", *map(str, arguments)]), *capsys.readouterr())
        assert status in (result.status, None), result.err
        return result

    return run
