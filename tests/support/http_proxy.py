"""A proxy on loopback in front of a web server.

A request's `?trouble=` is done to it the first time, or with `&always` each time.
"""

import contextlib
import re
import socket
import socketserver

from .processes import free_port
from .waiting import background


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        head = b""
        while b"\r\n\r\n" not in head:
            if not (data := self.request.recv(65536)):
                return
            head += data
        target = head.split()[1].decode()
        self.server.requests.append(target)
        found = re.match(r".*trouble=(\w+)[^&]*", target)
        first = self.server.seen.setdefault(found[0], self) if found else None
        trouble = found[1] if first is self or "&always" in target else ""
        if trouble == "unanswered":
            return self.request.recv(1)  # until the client gives up
        if trouble == "cache" and first is not self:
            return self.request.sendall(first.reply)
        length = re.search(rb"(?i)content-length: (\d+)", head)
        while length and len(head.partition(b"\r\n\r\n")[2]) < int(length[1]):
            head += self.request.recv(65536)
        if trouble in ("502", "429", "401"):
            return self.request.sendall(f"HTTP/1.1 {trouble} No\r\nRetry-After: 1\r\n\r\n".encode())
        if trouble == "noquery":
            head = head.replace(target.encode(), target.partition("?")[0].encode(), 1)
        room = int(trouble[3:]) if trouble.startswith("cut") else self.server.cut_at(head)
        self.reply = b""
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.server.target)) as upstream,
        ):
            upstream.sendall(re.sub(rb"(?i)connection: keep-alive", b"Connection: close", head))
            while room > 0 and (data := upstream.recv(65536)):
                self.reply += data
                if trouble != "buffer":
                    self.request.sendall(data[:room])
                room -= len(data)
                if trouble == "silent" and b"heartbeat=" in data:
                    self.request.recv(1)  # until the client gives up
                    return
            if trouble == "buffer":
                self.request.sendall(self.reply)


@contextlib.contextmanager
def http_proxy(target):
    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size, block_on_close = True, 2000, False

    with Server(("127.0.0.1", port := free_port()), _Handler) as server:
        server.target, server.seen, server.requests, server.url = target, {}, [], f"http://127.0.0.1:{port}"
        server.cut_at = lambda head: 10**9  # how many bytes of a reply get through
        background(server.serve_forever, 0.05)
        yield server
        server.shutdown()
