"""Every way to reach Redis that the contract suite runs on. Each gives a context's arguments."""

import subprocess

import fakeredis
import pytest
import redis
import upstash_redis
import valkey

from . import servers
from .clients import OwnPublisher, OwnSubscriber, upstash_stand_in
from .docs import snippet
from .processes import free_port, program


def documented_acl_rule():
    return snippet("docs/backends.md", "ACL SETUSER", "text").split()


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """A server with a password, an ACL user, TLS and a Unix socket."""
    folder = tmp_path_factory.mktemp("tls")
    key, certificate, tls_port = folder / "key.pem", folder / "certificate.pem", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    config = f"""
        requirepass p@ss
        unixsocket redis.sock
        tls-port {tls_port}
        tls-cert-file {certificate}
        tls-key-file {key}
        tls-auth-clients no
    """
    with servers.Server(config=config) as server:
        server.admin = redis.Redis(host="127.0.0.1", port=server.port, password="p@ss")
        server.admin.execute_command(*documented_acl_rule())
        server.tls_url = f"rediss://:p%40ss@127.0.0.1:{tls_port}?ssl_ca_certs={certificate}"
        yield server


@pytest.fixture(scope="session")
def cluster():
    with servers.cluster() as nodes:
        for node in nodes:
            node.client.execute_command(
                *documented_acl_rule(), *snippet("docs/backends.md", "+spublish", "text").split()
            )
        yield nodes


@pytest.fixture(scope="session")
def sentinel():
    with servers.sentinel() as (client, _, _):
        yield client


@pytest.fixture(scope="session")
def upstash(server):
    with upstash_stand_in(server.url) as stand_in:
        yield stand_in


def _client(kind, **settings):
    return lambda get: {"redis": kind(host="127.0.0.1", port=get("server").port, **settings)}


def _small_pool(get):
    pool = redis.BlockingConnectionPool.from_url(
        get("server").url, max_connections=1, protocol=2, decode_responses=True
    )
    return {"redis": redis.Redis(connection_pool=pool)}


def _own(get):
    subscriber = OwnSubscriber(get("server").url)
    get("stack").callback(subscriber.close)
    return {"publisher": OwnPublisher(get("server").url), "subscriber": subscriber}


USUAL = {
    "memory": lambda get: {"redis": "memory://"},
    "redis": lambda get: {"redis": get("server").url},
}


def _fakeredis(get):
    client = fakeredis.FakeRedis(host="one-for-all", decode_responses=True)
    client.ping()  # the first connection makes the database, and two at once could each get their own
    return {"redis": client}


OTHERS = {
    "fakeredis": _fakeredis,
    "valkey-resp3-text": _client(valkey.Valkey, protocol=3, decode_responses=True),
    "resp2-text-small-pool": _small_pool,
    "acl": lambda get: {"redis": f"redis://streams:secret@127.0.0.1:{get('guarded').port}"},
    "tls-password": lambda get: {"redis": get("guarded").tls_url},
    "resp3-unix": lambda get: {
        "redis": f"unix://:p%40ss@{get('guarded').folder}/redis.sock?protocol=3&db=3&health_check_interval=1"
    },
    "cluster": lambda get: {
        "redis": redis.RedisCluster.from_url(get("cluster")[0].url, username="streams", password="secret")
    },
    "valkey-cluster": lambda get: {"redis": valkey.ValkeyCluster("127.0.0.1", get("cluster")[1].port)},
    "sentinel": lambda get: {"redis": get("sentinel").master_for("main")},
    "own-subscriber": _own,
    "upstash-polling": lambda get: {"publisher": upstash_redis.Redis(get("upstash").url, "token")},
}
