import os

import pytest

from tests.support.environment import STAY_LOCAL
from tests.support.models import SMOL, make_fast_model
from tests.support.servers import FAKE, serve

os.environ.update(STAY_LOCAL)
# Else each engine compiles parts of its sampler on first use, which takes longer than its tests.
os.environ["TORCHDYNAMO_DISABLE"] = "1"


@pytest.fixture(scope="session")
def fast_model(tmp_path_factory):
    return str(make_fast_model(tmp_path_factory.mktemp("fast-model")))


@pytest.fixture(scope="session")
def smol_server():
    """The one SmolLM2 endpoint that real-engine tests share.

    It runs in float32, because in bfloat16 greedy text depends on what else is in the batch.
    """
    with serve(MODEL_NAME=SMOL, DTYPE="float32", MAX_MODEL_LEN=2048) as server:
        yield server


@pytest.fixture(scope="session")
def fake_server():
    with serve(FAKE) as server:
        yield server


def pytest_collection_modifyitems(items):
    """The test with two engines goes first, while the shared one is not yet a third."""
    items.sort(key=lambda item: item.path.name != "test_batch_engine.py")
