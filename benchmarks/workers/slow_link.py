"""Passes TCP from one loopback port to another, with a delay each way."""

import asyncio
import contextlib
import signal
import sys

port, target, round_trip_ms = map(int, sys.argv[1:])


async def carry(reader, writer):
    later = asyncio.get_running_loop().call_later
    with contextlib.suppress(OSError):
        while data := await reader.read(2**20):
            later(round_trip_ms / 2000, writer.write, data)
    later(round_trip_ms / 2000, writer.close)


async def link(reader, writer):
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target)
    await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))


async def main():
    await (await asyncio.start_server(link, "127.0.0.1", port)).serve_forever()


signal.signal(signal.SIGINT, signal.SIG_DFL)
asyncio.run(main())
