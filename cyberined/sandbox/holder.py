"""Keeps a job's network namespace alive, and makes sockets in it for cyberine.

Its standard input is a socket. A request is a family, a type and a protocol, a byte each, and the
reply carries the new socket. It ends when the input closes, as that does however cyberine dies.

It runs once per job, so it imports next to nothing, and nothing of cyberine.
"""

import _socket
import sys

if __name__ == "__main__":
    channel = _socket.socket(fileno=0)
    channel.send(b"+")
    while request := channel.recv(3):
        try:
            made = _socket.socket(*request)
        except OSError:
            channel.send(b"-")
        else:
            descriptor = made.fileno().to_bytes(4, sys.byteorder)
            channel.sendmsg([b"+"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor)])
            made.close()
