"""A name server on loopback that stands in for a cluster's, and gives each pod a loopback address."""

import asyncio
import secrets
import socket
import struct
from collections import defaultdict

_A_RECORD, _ANSWER, _NO_SUCH_NAME = 1, 0x8580, 0x8583


def new_address():
    return "127." + ".".join(str(1 + secrets.randbelow(250)) for _ in range(3))


class Names(asyncio.DatagramProtocol):
    def __init__(self):
        self.addresses = defaultdict(list)

    def add(self, name):
        self.addresses[name].append(address := new_address())
        return address

    def asked_for(self, target):
        """The same gRPC target, but looked up here."""
        assert target.startswith("dns:///")
        return target.replace("dns:///", f"dns://127.0.0.1:{self._socket.get_extra_info('sockname')[1]}/")

    def connection_made(self, transport):
        self._socket = transport

    def datagram_received(self, query, sender):
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode().lower())
            at += 1 + length
        known = self.addresses.get(".".join(labels), [])
        found = known if int.from_bytes(query[at + 1 : at + 3]) == _A_RECORD else []
        head = query[:2] + struct.pack("!5H", _ANSWER if known else _NO_SUCH_NAME, 1, len(found), 0, 0)
        record = struct.pack("!3HIH", 0xC00C, _A_RECORD, 1, 0, 4)
        answers = b"".join(record + socket.inet_aton(address) for address in found)
        self._socket.sendto(head + query[12 : at + 5] + answers, sender)
