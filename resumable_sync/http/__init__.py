"""Streams as HTTP responses, for any WSGI app. The Flask and Django modules are thin over this one."""

from ._formats import Event, parse_sse, sse
from ._protocols import Format
from ._response import StreamResponse, respond

__all__ = ["Event", "Format", "StreamResponse", "parse_sse", "respond", "sse"]
