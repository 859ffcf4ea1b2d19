import psutil
import pytest

from tests.support.jobs import run
from tests.support.models import fast_dtype
from tests.support.servers import serve


@pytest.mark.engine
@pytest.mark.long
def test_a_cpus_kv_cache_takes_no_memory_until_it_is_used(fast_model):
    with serve(MODEL_NAME=fast_model, DTYPE=fast_dtype(), KV_CACHE_MEMORY_BYTES="2G") as server:
        assert run(server, {"prompt": "Hi", "max_tokens": 2})[0]["usage"]["output"] == 2
        processes = [psutil.Process(server.pid), *server.descendants()]
        assert max(process.memory_info().rss for process in processes) < 2e9
