"""Streams as HTTP responses, for any WSGI app. The Flask and Django modules are thin over this one."""

from ._formats import sse
from ._protocols import Format
from ._response import StreamResponse, respond

__all__ = ["Format", "StreamResponse", "respond", "sse"]
