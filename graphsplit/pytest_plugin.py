"""The `graphsplit_pin` fixture. Every pytest run loads this file, so it imports nothing more."""

from collections.abc import Callable

import pytest

_UPDATE_FLAG = "--graphsplit-update"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("graphsplit").addoption(
        _UPDATE_FLAG, action="store_true", help="write the files that graphsplit_pin compares with"
    )


@pytest.fixture
def graphsplit_pin(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Pin a model's split points and fusions to a file beside the test.

    `graphsplit_pin(model, args, *, kwargs=None, options=None, name=None)` calls the model once, and
    compares what it finds with that file.
    """
    from graphsplit.testing.pins import Pins

    # The name includes the test's classes, but not what xdist appends to the node's id.
    nodes = request.node.listchain()
    name = "-".join(x.name for x in nodes if isinstance(x, pytest.Class | pytest.Item))
    return Pins(request.path, name, update=request.config.getoption(_UPDATE_FLAG, False))
