"""Two hosts with an image, both on loopback. Tests treat one of them as public."""

import contextlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from PIL import Image

PUBLIC, INTERNAL = "127.0.0.1", "127.0.0.2"


def picture():
    buffer = io.BytesIO()
    Image.new("RGB", (32, 32), "red").save(buffer, "PNG")
    return buffer.getvalue()


class _Handler(BaseHTTPRequestHandler):
    """Sends an image and a cookie, or redirects to the URL that follows a question mark."""

    def handle(self):
        self.server.connections += 1
        super().handle()

    def do_GET(self):
        self.server.requests.append(self.headers)
        target = urlsplit(self.path).query
        self.send_response(302 if target else 200)
        self.send_header(*(("Location", target) if target else ("Set-Cookie", "session=1")))
        self.end_headers()
        self.wfile.write(b"" if target else picture())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def media_host(address, port=0, tls=None):
    with ThreadingHTTPServer((address, port), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"http://{address}:{server.server_port}/"
        server.connections, server.requests = 0, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
