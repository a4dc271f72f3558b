import uuid

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, llama):
    """Three adapters on the tiny Llama, whose replies differ."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(3)]
    for seed, folder in enumerate(folders):
        tiny.make_adapter(folder, llama, seed)
    return list(map(str, folders))


@pytest.fixture
def name():
    return f"app-{uuid.uuid4().hex[:8]}"
