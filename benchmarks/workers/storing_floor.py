"""A yardstick: a thread for each source, and only the storage that we promise.

It claims the id before the source runs, stores text within 0.45 s, and stores the ending before a reader
sees it. It has no script, lease, cancel, limit, retry or follower in another process.
"""

import queue
import socket
import threading
import time
from urllib.parse import urlsplit

import hiredis

STORE_INTERVAL, TURNS = 0.45, 8


def held_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock


class Stream:
    def __init__(self, stream_id):
        self.id, self.chunks, self.stored = stream_id, [], 0
        self.running = held_lock()  # until the ending is stored

    def store_command(self):
        new = self.chunks[self.stored :]
        self.stored += len(new)
        return "XADD", f"{self.id}:log", "*", "b", "\x1f".join(new)

    def read_at_end(self):
        with self.running:
            yield from self.chunks


class StoringFloor:
    def __init__(self, url):
        self.socket = socket.create_connection(("127.0.0.1", urlsplit(url).port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.jobs = queue.SimpleQueue()  # commands, and a lock to release when they are answered
        self.streams = {}
        threading.Thread(target=self.send, daemon=True).start()
        threading.Thread(target=self.store_in_turns, daemon=True).start()

    def start(self, stream_id, make_stream):
        def drain():
            stream.chunks.extend(make_stream())
            del self.streams[stream_id]
            self.jobs.put(([stream.store_command(), ("SET", stream_id, "done")], stream.running))

        self.jobs.put(([("SET", stream_id, "running", "NX")], claiming := held_lock()))
        claiming.acquire()
        self.streams[stream_id] = stream = Stream(stream_id)
        threading.Thread(target=drain, daemon=True).start()
        return stream

    def store_in_turns(self):
        while True:
            for turn in range(TURNS):
                time.sleep(STORE_INTERVAL / TURNS)
                streams = list(self.streams.values())[turn::TURNS]
                commands = [each.store_command() for each in streams if len(each.chunks) > each.stored]
                self.jobs.put((commands, held_lock()))

    def send(self):
        replies = hiredis.Reader()
        while True:
            jobs = [self.jobs.get()]
            jobs += [self.jobs.get() for _ in range(self.jobs.qsize())]
            packed = [hiredis.pack_command(command) for commands, _ in jobs for command in commands]
            self.socket.sendall(b"".join(packed))
            for _ in packed:
                while (reply := replies.gets()) is False:
                    replies.feed(self.socket.recv(65536))
                assert not isinstance(reply, hiredis.ReplyError), reply
            for _, lock in jobs:
                lock.release()
