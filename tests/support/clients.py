"""Back ends of a user's own."""

import base64
import contextlib
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import redis

from .waiting import background


class OwnPublisher:
    def __init__(self, url):
        self._client = redis.Redis.from_url(url, decode_responses=True)

    def eval(self, script, keys, args):
        assert all(type(value) is str for value in [script, *keys, *args])
        return self._client.eval(script, len(keys), *keys, *args)


class OwnSubscriber:
    def __init__(self, url):
        self._pubsub = redis.Redis.from_url(url, decode_responses=True).pubsub()
        self._orders = queue.Queue()
        background(self._run)

    def subscribe(self, channel, callback):
        self._orders.put(
            lambda: self._pubsub.subscribe(**{channel: lambda message: callback(message["data"])})
        )

    def unsubscribe(self, channel):
        self._orders.put(lambda: self._pubsub.unsubscribe(channel))

    def close(self):
        self._orders.put(None)

    def _run(self):
        with self._pubsub:
            while True:
                if self._orders.empty():
                    self._pubsub.get_message(timeout=0.005)
                elif order := self._orders.get():
                    order()
                else:
                    return


def _in_base64(reply):
    if isinstance(reply, list):
        return [_in_base64(item) for item in reply]
    return base64.b64encode(reply).decode() if isinstance(reply, bytes) else reply


@contextlib.contextmanager
def upstash_stand_in(url):
    """Upstash's REST API for single commands, in front of a real Redis. `.requests` counts them."""
    client = redis.Redis.from_url(url)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            server.requests += 1
            command = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert self.headers["Upstash-Encoding"] == "base64"
            try:
                status, answer = 200, {"result": _in_base64(client.execute_command(*command))}
            except redis.ResponseError as error:
                status, answer = 400, {"error": str(error)}
            body = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
