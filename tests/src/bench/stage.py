"""A stage of a chain: it renders a report from its records, and calls the next stage if there is one."""

import http.client
import http.server
import json
import re
import sqlite3
import sys
import time

ALWAYS_WARM = 6999
RECORDS = [{"id": n, "name": f"item {n}", "price": n * 7 % 1000} for n in range(100_000)]
STORE = sqlite3.connect(":memory:")
STORE.execute("create table items (id integer primary key, name, price)")
STORE.executemany("insert into items values (:id, :name, :price)", RECORDS)


def call(port: int) -> list[float]:
    """The milliseconds that a service takes, and then those that it reports."""
    began = time.monotonic()
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/chain")
    later = json.load(connection.getresponse())
    return [1e3 * (time.monotonic() - began), *later]


class Stage(http.server.BaseHTTPRequestHandler):
    """Answers with the milliseconds that each later stage took, its own successors included."""

    def do_GET(self) -> None:
        rows = STORE.execute("select name, price from items where id < 2000 order by price")
        re.findall(r"item \d+", json.dumps([rows.fetchall(), RECORDS[:2000]]))
        times: list[float] = []
        if self.path == "/chain" and len(sys.argv) > 2:
            # Or the time in which this stage's own client comes back from swap would count as the next one's.
            call(ALWAYS_WARM)
            times = call(int(sys.argv[2]))
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(times).encode())


server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Stage)
print("ready", flush=True)
server.serve_forever()
