import pytest


@pytest.fixture
def export(command, tmp_path):
    def run(*flags, expect=0):
        status, _, errors = command(
            "export", tmp_path / "runs", "--out", tmp_path / "model", "--devices", "cpu", *flags
        )
        assert status == expect, errors
        return errors

    return run
