"""Connections that send no request."""

import asyncio
import contextlib
import socket

import uvicorn
from starlette.responses import PlainTextResponse

from polyvote.app.server.run import http_protocol, open_port
from tests.support.server import serving

REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


async def slow(scope, receive, send):
    await asyncio.sleep(0.5)
    await PlainTextResponse("done")(scope, receive, send)


@contextlib.asynccontextmanager
async def connecting():
    protocol, writers = http_protocol(), []
    config = uvicorn.Config(slow, http=protocol, lifespan="off", ws="none", log_config=None)
    server, listener = uvicorn.Server(config), open_port("127.0.0.1", 0)
    running = asyncio.create_task(server.serve([listener]))

    async def connect(first=b""):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(first)
        writers.append(writer)
        return reader, writer

    async with asyncio.timeout(20):
        yield connect
    for writer in writers:
        writer.close()
    server.should_exit = True
    await running


def test_late_headers_close_a_connection_and_a_slow_answer_does_not(monkeypatch):
    monkeypatch.setattr("polyvote.app.server.run.HEADER_TIMEOUT_S", 0.3)

    async def run():
        async with connecting() as connect:
            silent, _ = await connect()
            reader, writer = await connect(REQUEST)
            await reader.readuntil(b"done")
            writer.write(b"GET / HTTP/1.1\r\nX-Slow: ")
            while not (reader.at_eof() or reader.exception()):
                writer.write(b"x")
                await asyncio.sleep(0.05)
            assert await silent.read() == b""

    asyncio.run(run())


def test_more_silent_connections_than_the_server_has_files_do_not_stop_it(home):
    limited = ["sh", "-c", 'ulimit -n 200; exec "$@"', "sh"]
    with serving(home, wrapper=limited) as server, contextlib.ExitStack() as stack:
        address = server.http.base_url.host, server.http.base_url.port
        for _ in range(300):
            stack.enter_context(socket.create_connection(address))
        assert server.http.get("/health", timeout=5).status_code == 200
