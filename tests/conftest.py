import os
import sys

import pytest

from plbench.plugins.registry import _loaded_files, _registries

from .helpers import SHARED

# Threads that spin while they wait are many times slower beside another test process.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpus"):
        import torch

        if torch.cuda.device_count() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} GPU(s)")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLBENCH_CACHE", os.fspath(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLBENCH_CACHE", os.fspath(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def forget_plugins():
    """What a test registers is gone for the next."""
    search_path = list(sys.path)
    yield
    for registry in _registries:
        for plugin in list(registry._plugins.values()):
            if not plugin.built_in:
                registry.forget_module(plugin.source.module)
    _loaded_files.clear()
    sys.path[:] = search_path


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real data in ../shared, or in $PLBENCH_SHARED")
    return SHARED


@pytest.fixture
def command(capsys):
    """Run `plbench` in this process. Gives its exit status, standard output and standard error."""
    from plbench.tools.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
