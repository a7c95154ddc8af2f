"""Runs in a canary's pod, on the toolbox image's own Python. With no argument, it listens."""

import ctypes
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

PORT = 61930
CONNECT_SECONDS = 2
STACK_BYTES = 128 << 10  # The least that every machine allows. Only a page or two is touched.


def listen() -> None:
    has_both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_both else socket.AF_INET
    with socket.create_server(("", PORT), family=family, dualstack_ipv6=has_both) as listener:
        while True:
            listener.accept()[0].close()


def reaches(address: str) -> bool:
    try:
        socket.create_connection((address, PORT), CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def count_threads(most: int) -> None:
    """The kernel counts them as processes, and they take far less memory."""
    libc = ctypes.CDLL(None)
    attributes, thread = ctypes.create_string_buffer(128), ctypes.c_void_p()
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(STACK_BYTES))
    count = 0
    while count < most and not libc.pthread_create(
        ctypes.byref(thread), attributes, libc.pause, None
    ):
        count += 1
    print(count, flush=True)
    os._exit(0)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["reach", *addresses]:
            results = ThreadPoolExecutor(len(addresses)).map(reaches, addresses)
            print(*(address for address, ok in zip(addresses, results, strict=True) if ok))
        case ["threads", most]:
            count_threads(int(most))
        case _:
            listen()
