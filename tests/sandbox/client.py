"""Speaks the sandbox protocol to the command in its arguments."""

import collections
import json
import struct
import subprocess
import sys
import time


class Connection:
    def __init__(self, **opening):
        self.server = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.output = collections.defaultdict(bytes)
        self.say(0, **{"version": 1, **opening})

    def send(self, kind, channel, body, length=None):
        header = struct.pack(">cII", kind, channel, length or len(body))
        self.server.stdin.write(header + body)
        self.server.stdin.flush()

    def say(self, channel, **message):
        self.send(b"m", channel, json.dumps(message).encode())

    def start(self, channel, script, window=1 << 20, **more):
        self.say(channel, type="start", command=["sh", "-c", script], window=window, **more)

    def hear(self):
        """The next message that is not a note, with its channel."""
        while True:
            kind, channel, length = struct.unpack(">cII", self.server.stdout.read(9))
            body = self.server.stdout.read(length)
            if kind == b"o":
                self.output[channel] += body
            elif kind == b"m" and json.loads(body)["type"] != "note":
                return channel, json.loads(body)

    def expect(self, kind):
        _, message = self.hear()
        assert message["type"] == kind, message
        return message


def attach():
    connection = Connection(type="attach", name="p")
    connection.expect("ready")
    return connection


assert Connection(type="later", version=2).expect("refused")["cause"] == "version"
assert Connection(type="attach", name="p").expect("refused")["cause"] == "missing"
assert Connection(type="create", name="../p").expect("refused")

main = Connection(type="create", name="p", requests={"memory": "200M", "pids": 500}, unknown=1)
main.expect("ready")
assert Connection(type="create", name="p").expect("refused")["cause"] == "taken"

# The first has no room for its output and the second reads no input. Neither holds up the rest.
main.start(1, "echo 0123456789", window=4)
main.start(2, "sleep 100", input=True)
main.send(b"i", 2, bytes(65536))
for channel in range(3, 403):
    main.start(channel, f"echo {channel}")
finished = dict(main.hear() for _ in range(400))
assert all(main.output[channel] == b"%d\n" % channel for channel in range(3, 403)), finished
assert main.output[1] == b"0123"
main.send(b"w", 1, struct.pack(">I", 100))
assert main.hear()[0] == 1 and main.output[1] == b"0123456789\n"
main.say(2, type="kill")
assert main.expect("finished")["report"]["reason"] == "killed"
main.say(1, type="start")
assert main.expect("finished")["report"]["reason"] == "refused"

# A client that breaks the protocol loses its own connection, and nothing else.
for kind, body, length in [(b"m", b"", 1 << 31), (b"?", b"", 0), (b"m", b"[" * 9999, 0)]:
    rude = attach()
    rude.send(kind, 1, body, length)
    rude.expect("refused")
rude = attach()
rude.start(1, "sleep 100", input=True)
rude.send(b"i", 1, bytes(65537))
assert "not granted" in rude.expect("refused")["message"]

# It was never asked to be kept.
assert [one["name"] for one in Connection(type="list").expect("listing")["sandboxes"]] == ["p"]
main.server.stdin.close()
while Connection(type="list").expect("listing")["sandboxes"]:
    time.sleep(0.05)
assert Connection(type="attach", name="p").expect("ended")["reason"] == "removed"
print("all is well")
