"""A server that answers at once, as vLLM with our connector would. `python mock_server.py PORT`"""

import asyncio
import json
import sys
from typing import cast

EVENT = (
    b'data: {"id":"chatcmpl-8f3a5c0e9d7b4a21","object":"chat.completion.chunk","created":1790000000,"model":"m",'
    b'"choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":null,"token_ids":null}]}\n\n'
)
LAST_EVENTS = EVENT.replace(b'"finish_reason":null', b'"finish_reason":"stop"') + b"data: [DONE]\n\n"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
DESCRIPTION = {
    "version": 1,
    "ranks": [["127.0.0.1:1"]],
    "links": [],
    "token_bytes": 131_072,
    "pool_tokens": 1 << 24,
    "chunk_tokens": 8192,
}
COMPLETION = {"id": "chatcmpl-1", "kv_transfer_params": {"do_remote_prefill": True, "kvfabric": DESCRIPTION}}
MODELS = {"object": "list", "data": [{"id": "m", "object": "model"}]}


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def whole(document: object) -> bytes:
    body = json.dumps(document).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


SHORT_STREAM = STREAM_HEAD + chunk(EVENT) + chunk(LAST_EVENTS) + chunk(b"")
ANSWER = whole(COMPLETION)


class Connection(asyncio.Protocol):
    """A request with the word `endless` gets events for as long as it reads them."""

    def __init__(self) -> None:
        self.unread = b""
        self.is_writable = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        self.is_writable = True

    def data_received(self, data: bytes) -> None:
        self.unread += data
        head, found, body = self.unread.partition(b"\r\n\r\n")
        length = head.lower().partition(b"content-length:")[2].partition(b"\r\n")[0]
        if found and len(body) >= int(length or 0):
            self.unread = b""
            self.answer(head, body)

    def answer(self, head: bytes, body: bytes) -> None:
        if head.startswith(b"GET"):
            self.transport.write(whole(MODELS))
        elif b'"stream":true' not in body:
            self.transport.write(ANSWER)
        elif b"endless" in body:
            self.transport.write(STREAM_HEAD + chunk(EVENT))
            ENDLESS.append(self)
        else:
            self.transport.write(SHORT_STREAM)


ENDLESS: list[Connection] = []


async def main(port: int) -> None:
    """Each line on standard input sets the events that a stream gets in one write, and the seconds between writes."""
    loop = asyncio.get_running_loop()
    await loop.create_server(Connection, "127.0.0.1", port, backlog=4096)
    pace = [0.0, 0.05]

    def read_pace() -> None:
        line = sys.stdin.readline() or sys.exit()
        pace[:] = map(float, line.split())

    loop.add_reader(sys.stdin, read_pace)
    while True:
        events = chunk(EVENT) * int(pace[0])
        due = loop.time() + pace[1]
        ENDLESS[:] = [stream for stream in ENDLESS if not stream.transport.is_closing()]
        for stream in ENDLESS:
            if stream.is_writable:
                stream.transport.write(events)
        await asyncio.sleep(max(0.0, due - loop.time()))


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
