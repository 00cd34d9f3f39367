"""A client of the connector's control port."""

import http.client
import json
import random
import socket
from contextlib import ExitStack, closing, suppress


def call(address, method, path, body=None, headers=None):
    """The status and the JSON of the answer."""
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        text = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method, path, text, headers or {})
        response = connection.getresponse()
        return response.status, json.load(response)


def probe(prefill, decode, nbytes=1 << 20):
    """Both are descriptions."""
    body = {"ranks": decode["ranks"], "probe": decode["probe"], "bytes": nbytes}
    return call(prefill["control"], "POST", "/probe", body)


def free_ports(count):
    """The first of so many in a row. They lie below those that the system hands out, and Dynamo takes no higher."""
    while True:
        with suppress(OSError), ExitStack() as held:
            first = random.randrange(20_000, 32_000)
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
