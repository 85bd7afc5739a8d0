"""Writing to a slow reader."""

import asyncio
import os
import select

from support import until

from launcher.output.console import STDOUT, Console


def test_a_reader_that_takes_a_little_at_a_time_is_waited_for():
    async def drained_while_read_slowly(console, reader):
        draining = asyncio.ensure_future(console.drain(STDOUT, lambda: 1.0))
        for _ in range(100):
            os.read(reader, 10)
            await asyncio.sleep(0.02)
        while not draining.done():
            if select.select([reader], [], [], 0)[0]:
                os.read(reader, 1 << 16)
            await asyncio.sleep(0.001)
        return draining.result()

    (reader, writer), saved = os.pipe(), os.dup(STDOUT)
    os.dup2(writer, STDOUT)
    console = Console()
    try:
        console.write(STDOUT, bytes(2 << 20))
        until(lambda: os.read(reader, 1))
        assert asyncio.run(drained_while_read_slowly(console, reader))
    finally:
        console.close()
        os.dup2(saved, STDOUT)
        for fd in (reader, writer, saved):
            os.close(fd)
