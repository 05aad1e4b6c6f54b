"""Stands in for a model that calls a tool and then answers. It counts its calls, and notes each hang-up."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from resumable_sync.http import sse

USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
CALL = {"index": 0, "id": "c", "type": "function", "function": {"name": "count_users", "arguments": "{}"}}


def chunk(**fields):
    return sse({"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", **fields})


def delta(finish_reason=None, **fields):
    return chunk(
        choices=[{"index": 0, "delta": {"role": "assistant", **fields}, "finish_reason": finish_reason}]
    )


class _Handler(BaseHTTPRequestHandler):
    """The question says how the second call ends: "silent", "cut", or anything else for a proper end."""

    def do_GET(self):
        self._begin("application/json")
        self.wfile.write(json.dumps({"calls": self.server.calls, "hang_ups": self.server.hang_ups}).encode())

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        self.server.calls += 1
        self._begin("text/event-stream")
        question, last = messages[0]["content"], messages[-1]
        if last["role"] != "tool":
            self.wfile.write((delta(tool_calls=[CALL]) + delta("tool_calls")).encode())
        else:
            self.wfile.write((delta(content="Users: ") + delta(content=last["content"])).encode())
            if question == "silent":
                with contextlib.suppress(OSError):
                    self.rfile.read(1)
                self.server.hang_ups.append(time.time())
            if question in ("silent", "cut"):
                return
            self.wfile.write(delta("stop").encode())
        self.wfile.write((chunk(choices=[], usage=USAGE) + sse("[DONE]")).encode())

    def _begin(self, content_type):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def agent_model():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.calls, server.hang_ups, server.url = 0, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
