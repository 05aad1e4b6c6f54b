"""Stands in for OpenAI's and Anthropic's servers: says one word, goes silent, and notes each hang-up."""

import contextlib
import json
import queue
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from resumable_sync.http import sse


def openai_part(text, finish_reason=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
    return sse({"id": "c", "object": "chat.completion.chunk", "choices": [choice]})


MESSAGE = {"id": "m", "role": "assistant", "content": [], "usage": {"input_tokens": 1, "output_tokens": 1}}
ANTHROPIC = [
    {"type": "message_start", "message": MESSAGE},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hello"}},
]


@contextlib.contextmanager
def model():
    """Asked for any model but "silent" or "cut", it finishes its answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            if self.path == "/api/chat":  # Ollama's
                self.wfile.write(b'{"message": {"role": "assistant", "content": "Hello"}}\n')
            elif "chat" in self.path:
                self.wfile.write((openai_part(None) + openai_part("Hello")).encode())
            elif "messages" in self.path:
                self.wfile.write("".join(sse(part, event=part["type"]) for part in ANTHROPIC).encode())
            if request["model"] == "cut":
                return
            if request["model"] != "silent":
                self.wfile.write((openai_part(" world", "stop") + sse("[DONE]")).encode())
            else:
                with contextlib.suppress(OSError):
                    self.rfile.read(1)
                server.hang_ups.put(time.monotonic())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hang_ups, server.url = queue.Queue(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
