import pytest

from tests.qwen4exp.media.support import save_checkpoint


@pytest.fixture(scope="session")
def vision_checkpoint(tmp_path_factory):
    """Its folder, and transformers' model."""
    folder = tmp_path_factory.mktemp("seeing")
    return folder, save_checkpoint(folder)
