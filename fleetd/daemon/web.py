"""The TCP port, which only reads: the metrics, the health check and the live page."""

import errno
import ipaddress
import json
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from fleetd.daemon import story
from fleetd.daemon.fleet import Fleet
from fleetd.daemon.metrics import Metrics
from fleetd.results import report
from fleetd.store.tables import Run

Handler = Callable[[Request, Fleet], Awaitable[Response]]

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}
_OWN_NAMES = ("localhost", "host.docker.internal")


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def _is_loopback(host: str) -> bool:
    return host in _OWN_NAMES or bool((address := _address(host)) and address.is_loopback)


class Web:
    def __init__(self, listen: tuple[str, int], fleet: Callable[[], Fleet | None]) -> None:
        self._listen, self._fleet = listen, fleet
        self._metrics: tuple[Fleet, Metrics] | None = None
        self.url: str | None = None
        self.trouble: str | None = None

    def bind(self) -> socket.socket | None:
        host, port = self._listen
        shown = f"[{host}]" if ":" in host else host
        try:
            listener = socket.create_server(self._listen, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            why = "is taken" if error.errno == errno.EADDRINUSE else f"can't be used ({error.strerror})"
            self.trouble = f'metrics are not served, nor the page: {shown}:{port} {why}. Set "listen" in the config'
            return None
        shown = "localhost" if host in ("0.0.0.0", "::") else shown
        self.url, self.trouble = f"http://{shown}:{listener.getsockname()[1]}/", None
        return listener

    def routes(self) -> list[Route]:
        """Those that begin with `_` are the page's own, and may change."""
        for_machines = {"/metrics": self._scrape, "/healthz": self._health}
        for_people = {
            "/": self._page,
            "/_overview": self._overview,
            "/_cells": self._cells,
            "/_plotly.js": self._library,
        }
        return [
            Route(path, self._guarded(handler, any_name=path in for_machines))
            for path, handler in (for_machines | for_people).items()
        ]

    def _is_for_us(self, request: Request, *, any_name: bool) -> bool:
        """A web site can point a name of its own at this port, and then read what it serves."""
        try:
            host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
        except ValueError:
            return False
        if _is_loopback(host) or host == self._listen[0].lower():
            return True
        ours = (socket.gethostname().lower(), f"{socket.gethostname().lower()}.local")
        return not _is_loopback(self._listen[0]) and (any_name or host in ours or _address(host) is not None)

    def _guarded(self, handler: Handler, *, any_name: bool) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            if not self._is_for_us(request, any_name=any_name):
                return PlainTextResponse("fleetd does not answer to that host name\n", 403)
            if (fleet := self._fleet()) is None:
                return PlainTextResponse("not ready\n", 503)
            response = await handler(request, fleet)
            for name, value in _HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return respond

    async def _scrape(self, _: Request, fleet: Fleet) -> Response:
        if self._metrics is None or self._metrics[0] is not fleet:
            self._metrics = fleet, Metrics(fleet)
        return Response(self._metrics[1].scrape(), media_type=CONTENT_TYPE_LATEST)

    async def _health(self, _request: Request, _fleet: Fleet) -> Response:
        return PlainTextResponse("ok\n")

    def _run(self, request: Request, fleet: Fleet) -> Run | None:
        if not (wanted := request.query_params.get("run")):
            return fleet.worth_watching()
        return fleet.store.run(wanted) or next((row for row in fleet.store.runs() if row.name == wanted), None)

    async def _overview_json(self, request: Request, fleet: Fleet) -> str:
        row = self._run(request, fleet)
        return json.dumps(row and await story.overview(fleet, row))

    async def _page(self, request: Request, fleet: Fleet) -> Response:
        overview = await self._overview_json(request, fleet)
        missing = overview == "null" and "run" in request.query_params
        return HTMLResponse(report.document(overview, "null", live=True), 404 if missing else 200)

    async def _overview(self, request: Request, fleet: Fleet) -> Response:
        return Response(await self._overview_json(request, fleet), media_type="application/json")

    async def _cells(self, request: Request, fleet: Fleet) -> Response:
        row = self._run(request, fleet)
        return Response(await story.cells_json(fleet, row) if row else "null", media_type="application/json")

    async def _library(self, _request: Request, _fleet: Fleet) -> Response:
        headers = {"Cache-Control": "max-age=3600"}
        return Response(report.charting_library(), media_type="text/javascript", headers=headers)
