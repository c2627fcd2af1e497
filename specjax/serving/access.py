"""Who may use the server: the address that it listens on, and its API keys."""

import hashlib
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from specjax.serving.errors import RequestError
from specjax.utils.errors import OptionError, check_integer, show, summary

KEY_VARIABLE = "SPECJAX_API_KEY"
# A connection whose reader takes nothing for this long is closed, where the system can do that.
STALLED_READER_SECONDS = 60
_AUTHORITY = re.compile(r"(?:\w+://)?(?:\[(?P<ipv6>.*)\]|(?P<name>[^:]*))(?::\d+)?")


def read_keys(given: Sequence[str]) -> list[str]:
    """Those given, or else those of the environment, with commas between them."""
    keys = list(given)
    if not keys and (listed := os.environ.get(KEY_VARIABLE)):
        keys = [key.strip() for key in listed.split(",")]
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise OptionError("An API key must be printable ASCII with no spaces, and not empty.")
    return keys


class Address(NamedTuple):
    family: socket.AddressFamily
    address: Any

    @classmethod
    def resolve(cls, host: str, port: int, has_keys: bool) -> "Address":
        check_integer("--port", port, 0, 65535)
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        except (OSError, UnicodeError) as error:
            raise OptionError(f"--host {show(host)} is no address ({summary(error)}).") from error
        if not has_keys and not _is_loopback(str(address[0])):
            raise OptionError(
                f"On {show(host)}, other machines could use the server, so it needs an API key. "
                f"Give --api-key or set {KEY_VARIABLE}, or leave out --host."
            )
        return cls(family, address)

    def bind(self) -> socket.socket:
        """The socket does not listen yet, so connections are refused until the server is ready."""
        # With the protocol stated, asyncio turns off Nagle's delay of small writes.
        listener = socket.socket(self.family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):
            listener.setsockopt(socket.IPPROTO_TCP, option, STALLED_READER_SECONDS * 1000)
        try:
            listener.bind(self.address)
        except OSError as error:
            listener.close()
            raise self._unusable(error) from error
        return listener

    def listen(self, listener: socket.socket) -> str:
        """Returns the server's URL. Another server may have begun to listen there since `bind`."""
        try:
            listener.listen()
        except OSError as error:
            raise self._unusable(error) from error
        host, port = listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def _unusable(self, error: OSError) -> OptionError:
        return OptionError(
            f"Port {self.address[1]} of {self.address[0]} cannot be used ({summary(error)}). "
            "Give another --port or --host."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _names_loopback(header: str) -> bool:
    found = _AUTHORITY.fullmatch(header)
    return found is not None and _is_loopback(found["ipv6"] or found["name"] or "")


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class Gate:
    """Middleware that lets a request in, and notes its user: a hash of its key, or None."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = list(map(_digest, keys))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] != "/health":
                scope["user"] = self._user(Headers(scope=scope))
        except RequestError as error:
            await error.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _user(self, headers: Headers) -> str | None:
        if not self._digests:
            # A web page can reach loopback too, by its address or by a name that it rebinds.
            if not all(map(_names_loopback, headers.getlist("host") + headers.getlist("origin"))):
                raise RequestError(
                    403,
                    "Without an API key, the server answers only requests to localhost, and none "
                    "from another site's web page. Start it with --api-key.",
                )
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = _digest(key.strip())
        is_known = any(hmac.compare_digest(digest, each) for each in self._digests)
        if scheme.lower() != "bearer" or not is_known:
            raise RequestError(401, "Give a valid API key, as 'Authorization: Bearer KEY'.")
        return digest
