"""Where `--html` writes, and where it does not."""

import os
import shutil

import pytest

from tests.viewer import samples


def test_export_writes_and_replaces_a_page(view, tmp_path):
    for _ in range(2):
        assert view(samples.FROZEN, "--html", tmp_path / "page.html").out == ""
    assert "default-src 'none'" in (tmp_path / "page.html").read_text()
    assert "cannot write" in view(samples.FROZEN, "--html", tmp_path / "no" / "a", status=1).err


@pytest.mark.parametrize("alias", [None, os.symlink, os.link, shutil.copy])
def test_export_never_overwrites_a_dump(view, tmp_path, alias):
    target = dump = samples.model(4).write(tmp_path)
    if alias:
        alias(dump, target := tmp_path / "page.html")
    content = dump.read_bytes()
    assert "is a dump file" in view(tmp_path, "--html", target, status=1).err
    assert target.read_bytes() == content
