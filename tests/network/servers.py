"""The other machine of a test's network: a resolver, a web server and a proxy.

The file `zone` has names with their addresses, parted by `;`. What is asked goes to `asked.log`.
"""

import contextlib
import http.server
import select
import socket
import socketserver
import ssl
import struct
import threading
from pathlib import Path

released = threading.Event()


def log(*words):
    with Path("asked.log").open("a") as file:
        file.write(" ".join(map(str, words)) + "\n")


class Resolver(socketserver.BaseRequestHandler):
    def handle(self):
        query, labels, at = self.request[0], [], 12
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode())
            at += 1 + query[at]
        name, kind = ".".join(labels), query[at + 2]
        log("dns", name)
        zone = {
            words[0]: words[1:] for words in map(str.split, Path("zone").read_text().split(";"))
        }
        family = socket.AF_INET6 if kind == 28 else socket.AF_INET
        found = [
            socket.inet_pton(family, a) for a in zone.get(name, []) if (":" in a) == (kind == 28)
        ]
        head = struct.pack("!5H", 0x8180 if name in zone else 0x8183, 1, len(found), 0, 0)
        records = b"".join(struct.pack("!3HIH", 0xC00C, kind, 1, 0, len(a)) + a for a in found)
        self.request[1].sendto(query[:2] + head + query[12 : at + 5] + records, self.client_address)


class Web(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, *arguments):
        super().__init__(*arguments, directory="site")

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        host = self.headers["Host"]
        log("get", host, self.path, self.headers["Authorization"])
        if host == "index.pkg.test":
            scheme = "https" if isinstance(self.connection, ssl.SSLSocket) else "http"
            self.answer(302, "", Location=f"{scheme}://files.pkg.test{self.path}")
        elif self.path == "/":
            self.answer(200, self.connection.getsockname()[0].replace("::ffff:", "") + "\n")
        elif self.path == "/stream":
            self.answer(200, "6\r\nfirst\n\r\n", **{"Transfer-Encoding": "chunked"})
            released.wait()
            self.wfile.write(b"7\r\nsecond\n\r\n0\r\n\r\n")
        elif self.path == "/upgrade":
            self.wfile.write(
                b"HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n"
            )
            self.wfile.write(self.rfile.readline())
            self.close_connection = True
            self.connection.unwrap()
        elif self.path == "/release":
            released.set()
            self.answer(200, "")
        else:
            super().do_GET()

    def send_header(self, name, value):
        if (self.path, name) != ("/stream", "Content-Length"):
            super().send_header(name, value)

    def do_POST(self):
        if self.path == "/early":
            # In one write, since the reset that follows drops whatever has not been sent.
            headers = "".join(f"X-{n}: {n}\r\n" for n in range(150))
            self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.wfile.write(f"HTTP/1.1 413 No\r\n{headers}Content-Length: 0\r\n\r\n".encode())
            self.close_connection = True
            return
        body = self.rfile.read(int(self.headers["Content-Length"]))
        log("post", self.headers["Host"], len(body), body[:12].decode())
        self.answer(200, "")

    def do_CONNECT(self):
        log("connect", self.path, self.headers["Proxy-Authorization"])
        name, port = self.path.split(":")
        if name.startswith("guarded."):
            self.answer(407, "")
            return
        if name.startswith("barred."):
            self.answer(403, "")
            return
        ends = [self.connection, socket.create_connection(("127.0.0.1", port))]
        self.wfile.write(b"HTTP/1.1 200 Connected\r\n\r\n")
        with contextlib.suppress(OSError):
            while piece := (ready := select.select(ends, [], [])[0][0]).recv(1 << 16):
                ends[ready is ends[0]].sendall(piece)
        self.close_connection = True

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6
    request_queue_size = 2048

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)

    def finish_request(self, request, client):
        with contextlib.suppress(OSError):
            is_tls = self.server_address[1] == 443
            super().finish_request(tls.wrap_socket(request, True) if is_tls else request, client)


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("web.crt", "web.key")
servers = [Server(("::", port), Web) for port in (80, 443, 3128)]
for server in [*servers, socketserver.UDPServer(("203.0.113.2", 53), Resolver)]:
    threading.Thread(target=server.serve_forever).start()
print("ready", flush=True)
