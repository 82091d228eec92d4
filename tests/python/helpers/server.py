"""`ringfeed serve` in the background, and a client for it."""

import http.client
import json
import socket

import numpy as np

from helpers.waiting import eventually


class Server:
    def __init__(self, start, *flags, prefix=()):
        self.run = start("run", "--port", 0, *flags, command="serve", out="server", prefix=prefix)
        address = self.run.owner.stdout.readline().decode()
        assert address.startswith("listening on http://127.0.0.1:"), self.run.errors.read_text()
        self.port = int(address.rsplit(":", 1)[1])

    def connect(self, sent):
        link = socket.create_connection(("127.0.0.1", self.port), timeout=20)
        link.sendall(sent)
        return link

    def ask(self, body=None, path="/predict"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body) if isinstance(body, list | dict) else body
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        return response.status, json.load(response)

    def rows(self, body):
        status, answer = self.ask(body)
        assert status == 200, answer
        chances = [f"{np.float32(chance):.6f}" for chance in answer["probabilities"]]
        return [list(pair) for pair in zip(answer["predictions"], chances, strict=True)]

    def health(self):
        return self.ask(path="/health")[1]

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def workers(self, count):
        def found():
            return [pid for role, pid in self.run.processes().items() if role.startswith("rf:worker")]

        return eventually(lambda: len(pids := found()) == count and pids)
