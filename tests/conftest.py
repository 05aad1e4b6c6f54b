import contextlib
import signal
import uuid

import pytest
from support import backends, sources
from support.backends import cluster, guarded, sentinel, upstash  # noqa: F401 (fixtures)
from support.processes import MODES, Child
from support.proxy import Proxy
from support.servers import Server

from resumable_sync import ResumableStreamContext

# A shell's background job ignores Ctrl-C, and so would the servers that the tests press it on.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def server():
    with Server() as server:
        yield server


@pytest.fixture(autouse=True)
def no_forbidden_source_ran():
    sources.forbidden_runs.clear()
    yield
    assert not sources.forbidden_runs, "a source ran that must not"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def own_server(stack):
    """A server that the test may stop or break."""
    return stack.enter_context(Server())


@pytest.fixture
def proxy(stack, server):
    return stack.enter_context(Proxy(server.port))


@pytest.fixture
def prefix():
    return f"resumable-sync:{uuid.uuid4().hex[:8]}"


@pytest.fixture
def connect(stack, prefix, request):
    """Makes contexts that share the test's keys. Two of them are as apart as two processes."""

    def connect(redis=None, **options):
        if redis is None and "publisher" not in options:
            redis = request.getfixturevalue("server").url
        context = ResumableStreamContext(redis, **{"key_prefix": prefix, **options})
        stack.callback(context.close, 0)
        return context

    return connect


def _marks(backend):
    differs = backend in ("tls-password", "cluster", "sentinel", "own-subscriber")
    return [pytest.mark.backends, *([pytest.mark.gevent_too] if differs else [])]


@pytest.fixture(
    params=[*backends.USUAL, *(pytest.param(name, marks=_marks(name)) for name in backends.OTHERS)]
)
def make_context(request, connect):
    """As `connect`, on every back end in turn."""
    arguments = {**backends.USUAL, **backends.OTHERS}[request.param]
    return lambda **options: connect(**arguments(request.getfixturevalue), **options)


@pytest.fixture
def here(make_context):
    return make_context()


@pytest.fixture
def there(make_context):
    return make_context()


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def child(stack, server, prefix):
    def child(code, mode="threads", url=None, **options):
        return Child(stack, code, mode, {"REDIS_URL": url or server.url, "PREFIX": prefix}, **options)

    return child
