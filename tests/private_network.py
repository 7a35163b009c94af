"""Asks a server for images from hosts of several kinds, and prints the outcomes. It runs in a network of its own.

All the hosts and the resolver are this process, on aliases of loopback.
"""

import fcntl
import http.server
import json
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections import Counter

from harness import CHAT, Server
from imaging import FOLDER, chat, flat

SIOCSIFADDR, A_RECORD = 0x8916, b"\0\1"
PUBLIC, PRIVATE, LINK_LOCAL, LOOPBACK = "11.0.0.1", "10.0.0.1", "169.254.7.7", "127.0.0.1"
# The answers to each look-up of a name in turn. The last is repeated.
NAMES = {"public": [[PUBLIC]], "private": [[PRIVATE]], "both": [[PUBLIC, PRIVATE]], "changing": [[PUBLIC], [PRIVATE]]}


def resolve(handle):
    asked = Counter()
    while True:
        query, client = handle.recvfrom(512)
        question = query[12 : query.index(0, 12) + 5]
        name, addresses = query[13 : 13 + query[12]].decode(), []
        if question[-4:-2] == A_RECORD and name in NAMES:
            addresses = NAMES[name][min(asked[name], len(NAMES[name]) - 1)]
            asked[name] += 1
        records = b"".join(b"\xc0\x0c" + struct.pack(">HHIH", 1, 1, 0, 4) + socket.inet_aton(one) for one in addresses)
        handle.sendto(query[:2] + struct.pack(">5H", 0x8180, 1, len(addresses), 0, 0) + question + records, client)


class Host(http.server.BaseHTTPRequestHandler):
    """`/to/HOST` redirects there."""

    def do_GET(self):
        reached.append(self.connection.getsockname()[0])
        self.send_response(302 if self.path.startswith("/to/") else 200)
        self.send_header("Location", f"http://{self.path.removeprefix('/to/')}/")
        self.end_headers()
        self.wfile.write(flat("red"))


def outcomes(places, *flags):
    found = {}
    with Server("serve", FOLDER / "qwen3-vl", "--port", 0, *flags) as server:
        for place in places:
            reached.clear()
            response = server.ready().post(CHAT, messages=chat([f"http://{place}"]), max_tokens=1)
            found[place] = [response.json().get("error", {}).get("message", "taken"), reached.copy()]
    return found


if __name__ == "__main__":
    reached: list[str] = []
    resolver = socket.socket(type=socket.SOCK_DGRAM)
    for alias, address in enumerate([PUBLIC, PRIVATE, LINK_LOCAL]):
        request = struct.pack("16sH2x4s16x", f"lo:{alias}".encode(), socket.AF_INET, socket.inet_aton(address))
        fcntl.ioctl(resolver, SIOCSIFADDR, request)
    resolver.bind((LOOPBACK, 53))
    threading.Thread(target=resolve, args=[resolver], daemon=True).start()
    threading.Thread(target=http.server.ThreadingHTTPServer(("", 80), Host).serve_forever, daemon=True).start()
    with tempfile.NamedTemporaryFile("w") as settings:
        print(f"nameserver {LOOPBACK}", file=settings, flush=True)
        subprocess.run(["mount", "--bind", settings.name, "/etc/resolv.conf"], check=True)
        print(json.dumps(outcomes(json.loads(sys.argv[1]), *sys.argv[2:])))
