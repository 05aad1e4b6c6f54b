import sys
from importlib import import_module
from socketserver import ThreadingMixIn
from urllib.parse import parse_qsl
from wsgiref.simple_server import WSGIServer, make_server
from wsgiref.validate import validator

from resumable_sync import ResumableStreamContext
from resumable_sync.http import respond

from . import steered

context = ResumableStreamContext(watchdog_interval=0.2, lease=2)


@validator
def app(environ, start_response):
    query = dict(parse_qsl(environ["QUERY_STRING"]))
    stream_id = environ["PATH_INFO"].removeprefix("/s").removeprefix("/") or None
    source = steered.source(stream_id) if "start" in query else None
    return respond(context, environ, stream_id, source, **steered.options(query))(environ, start_response)


class Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


if __name__ == "__main__":
    application = import_module(f"apps.{sys.argv[1]}").app
    make_server("127.0.0.1", int(sys.argv[2]), application, Server).serve_forever()
