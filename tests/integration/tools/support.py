"""What these tests share: a web server on loopback, and ways into the journal."""

import asyncio
import contextlib
import sqlite3
from urllib.parse import urlsplit

import h11

from tests.support.stack import DONE


class Site:
    """`pages` maps a path to (status, headers, body), or to a function of the request's body."""

    def __init__(self):
        self.pages, self.requests = {}, []

    def serve(self, path, body, content_type="text/html", status=200, **headers):
        body = body.encode() if isinstance(body, str) else body
        self.pages[path] = (status, {"Content-Type": content_type, **headers}, body)
        return self.url + path

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._answer, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _answer(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            parser, content = h11.Connection(h11.SERVER), b""
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    parser.receive_data(await reader.read(65536))
                elif isinstance(event, h11.Request):
                    self.requests.append(request := event)
                else:
                    content += event.data
            page = self.pages.get(urlsplit(request.target.decode()).path, (404, {}, b""))
            status, headers, body = page(content) if callable(page) else page
            headers = {**headers, "Content-Length": len(body), "Connection": "close"}
            head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            writer.write(f"HTTP/1.1 {status} \r\n{head}\r\n".encode() + body)
            await writer.drain()


async def results(stack, *turns, **fields):
    """The results of a task that takes these turns, and is offered the tools that they call."""
    names = [each["name"] for turn in turns for each in turn["tool_calls"]]
    task = await stack.run([*turns, DONE], **{"tools": set(names)} | fields)
    by_id = {result.call_id: result for result in task.assert_succeeded().of("tool_result")}
    return [by_id[call_id] for call_id in sorted(by_id, key=_place)]


def _place(call_id):
    return [int(number) for number in call_id.split("_")[1:]]


def sql(stack, statement, *values):
    path = stack.agent.data_dir / "workcell.sqlite"
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as connection, connection:
        return connection.execute(statement, values).fetchall()


@contextlib.contextmanager
def holding_back(stack, kind):
    """The journal can't store such events meanwhile, so a kill lands just before one."""
    sql(
        stack,
        f"CREATE TRIGGER held BEFORE INSERT ON events WHEN new.kind = '{kind}' "
        "BEGIN SELECT abs(-9223372036854775807 - 1); END",  # fails as a full disk would
    )
    try:
        yield
    finally:
        sql(stack, "DROP TRIGGER held")
