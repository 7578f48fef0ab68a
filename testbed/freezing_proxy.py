"""A TCP proxy on loopback that can go silent without closing anything, as after a failover."""

import contextlib
import select
import socket
import socketserver
import threading


class FreezingProxy(socketserver.ThreadingTCPServer):
    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.target_port = self.server_address[1], target_port
        self.accepted, self._frozen_up_to = 0, 0
        self._ended = threading.Event()

    def freeze(self, new_ones_too=False):
        """The connections that are open pass nothing on, ever again."""
        self._frozen_up_to = float("inf") if new_ones_too else self.accepted

    def finish_request(self, client, _):
        number = self.accepted = self.accepted + 1
        target = ("127.0.0.1", self.target_port)
        with contextlib.suppress(OSError), socket.create_connection(target) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self._ended.is_set():
                for source in select.select([client, server], [], [], 0.05)[0]:
                    if number <= self._frozen_up_to:
                        self._ended.wait()
                        return
                    if not (data := source.recv(1 << 16)):
                        return
                    (server if source is client else client).sendall(data)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self.shutdown()
        self.server_close()
