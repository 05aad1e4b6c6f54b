"""Stands in for OpenAI's server. The question says how many tokens to send, and how far apart."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        count, gap = request["messages"][0]["content"].split()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for n in range(int(count)):
            choice = {"index": 0, "delta": {"content": f"<{n}>"}, "finish_reason": None}
            part = {
                "id": "c",
                "object": "chat.completion.chunk",
                "created": 1,
                "model": "m",
                "choices": [choice],
            }
            self.wfile.write(f"data: {json.dumps(part)}\n\n".encode())
            time.sleep(float(gap))
        self.wfile.write(b"data: [DONE]\n\n")


ThreadingHTTPServer.request_queue_size = 1000
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
