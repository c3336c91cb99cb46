"""Whether this host can reach another, and from which of its addresses."""

import socket

SECONDS = 3.0


def own_address(host: str) -> str:
    """That from which this host would reach ``host``. Nothing is sent."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise OSError(f"cannot reach {host}: {_cause(error)}") from None


def obstacle(host: str, port: int) -> str | None:
    """What keeps a connection from being made, if anything does."""
    try:
        socket.create_connection((host, port), SECONDS).close()
    except OSError as error:
        return _cause(error)
    return None


def listener(address: str) -> socket.socket:
    """On a free port."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)


def _cause(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "that name has no address"
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens on that port, or a firewall rejects it"
    if isinstance(error, TimeoutError):
        return "nothing answers, as when a firewall or NAT drops the packets"
    return f"there is no way to that address ({error.strerror})"
