"""On a GPU these tests run for real; elsewhere, in Triton's interpreter. They need only pytest and torch."""

import pytest

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KVCHAT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
