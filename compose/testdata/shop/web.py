"""A shop. POST /ITEM orders two of it in one transaction, and POST /ITEM?open leaves that open after the first."""

import os
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer

import psycopg2

left_open: list[object] = []


def redis(*args: str) -> str:
    return subprocess.check_output(["redis-cli", "-h", "cache", *args], text=True).strip()


class Shop(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        db = psycopg2.connect(os.environ["DATABASE"])
        cursor = db.cursor()
        cursor.execute("select item from orders order by item")
        self.answer(f"{' '.join(item for item, in cursor)}; {redis('get', 'orders')} cached; {len(left_open)} open")
        db.close()

    def do_POST(self) -> None:
        item, _, is_open = self.path[1:].partition("?")
        db = psycopg2.connect(os.environ["DATABASE"])
        db.cursor().execute("insert into orders values (%s)", [item])
        if is_open:
            left_open.append(db)
        else:
            db.cursor().execute("insert into orders values (%s)", [item])
            db.commit()
            db.close()
            redis("incr", "orders")
        self.answer("")

    def answer(self, text: str) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


HTTPServer(("127.0.0.1", 8000), Shop).serve_forever()
