"""A proxy on loopback that puts faults between a client and Redis."""

import contextlib
import socket
import time

import hiredis

from .processes import free_port
from .waiting import background


def _pack(reply):
    if isinstance(reply, list):
        return b"*%d\r\n" % len(reply) + b"".join(map(_pack, reply))
    if isinstance(reply, bytes):
        return b"$%d\r\n%s\r\n" % (len(reply), reply)
    if isinstance(reply, int):
        return b":%d\r\n" % reply
    return b"$-1\r\n" if reply is None else b"-%s\r\n" % str(reply).encode()


class Link:
    def __init__(self, proxy, client):
        self._proxy = proxy
        self._client = client
        self._server = socket.create_connection(("127.0.0.1", proxy.target))
        for end in (client, self._server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.subscriber = False
        self.swallows = set()  # "requests", "replies": a half-open connection
        self._cut_at_reply = False

    def kill(self):
        for end in (self._client, self._server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def run(self):
        replies = background(self._pump, self._server, self._reply)
        self._pump(self._client, self._request)
        replies.result()
        self._client.close()
        self._server.close()
        self._proxy.links.discard(self)

    def _pump(self, source, forward):
        parser = hiredis.Reader()
        with contextlib.suppress(OSError):
            while data := source.recv(2**20):
                forward(data, parser)
        self.kill()

    def _request(self, data, parser):
        if "requests" in self.swallows:
            return
        self._proxy.round_trips += not self.subscriber
        parser.feed(data)
        while (command := parser.gets()) is not False:
            self.subscriber |= command[0] in (b"SUBSCRIBE", b"SSUBSCRIBE")
            self._proxy.largest = max(self._proxy.largest, len(_pack(command)))
            self._cut_at_reply |= bool(self._proxy.on_command(command))
        if self._proxy.latency:
            time.sleep(self._proxy.latency)
        self._server.sendall(data)

    def _reply(self, data, parser):
        if self._cut_at_reply:
            return self.kill()
        if "replies" in self.swallows:
            return
        parser.feed(data)
        out = []
        while (reply := parser.gets()) is not False:
            self._proxy.largest = max(self._proxy.largest, len(_pack(reply)))
            if self.subscriber and isinstance(reply, list) and reply[0] in (b"message", b"smessage"):
                out += self._proxy.on_message(self, reply)
            else:
                out.append(reply)
        self._client.sendall(_pack_all(out) if self.subscriber else data)


def _pack_all(replies):
    return b"".join(map(_pack, replies))


class Proxy:
    def __init__(self, target):
        self.target = target
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.links = set()
        self.latency = self.round_trips = 0
        self.refusing = False
        self.largest = 0  # of any command, reply or message, in bytes
        self.on_command = lambda command: False  # True: run it, then cut the connection before the reply
        self.on_message = lambda link, message: [message]  # the messages to deliver in its place

    def cut(self):
        self.refusing = True
        self.kill()

    def mend(self):
        self.refusing = False

    def kill(self):
        for link in list(self.links):
            link.kill()

    def subscribers(self):
        return [link for link in list(self.links) if link.subscriber]

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            try:
                if self.refusing:
                    raise ConnectionRefusedError
                self.links.add(link := Link(self, client))
                background(link.run)
            except OSError:
                client.close()

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", self.port))
        background(self._accept)
        return self

    def __exit__(self, *exc_info):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
