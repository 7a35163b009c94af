"""A Ray Serve deployment. Each replica runs `tokenmill serve`, and relays its whole HTTP API."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from yarl import URL

from tokenmill._server_process import ServerProcess

__all__ = ["Tokenmill", "build"]

# These describe one connection, and each side has its own.
_NOT_RELAYED = {"connection", "content-length", "date", "expect", "keep-alive", "transfer-encoding"}


# Ray's default of 5 requests a replica would leave the engine nothing to batch.
@serve.deployment(max_ongoing_requests=256, health_check_period_s=2, graceful_shutdown_timeout_s=30)
class Tokenmill:
    """`Tokenmill.bind(model, **flags)` takes the flags of `tokenmill serve`, with underscores."""

    async def __init__(self, model: str, **flags: Any) -> None:  # type: ignore[misc]
        cores = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 0))
        if cores and "threads" not in flags:
            flags["threads"] = max(1, cores // int(flags.get("tensor_parallel_size", 1)))
        self._server = await asyncio.to_thread(ServerProcess, model, flags)
        self._client = aiohttp.ClientSession(
            # A connection for each request costs little here, and none can be closed just as it is used again.
            connector=aiohttp.UnixConnector(self._server.socket, limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            skip_auto_headers=["Accept-Encoding", "Content-Type"],
        )

    async def __call__(self, request: Request) -> Response:
        path = request.scope["raw_path"].decode("latin-1").removeprefix(request.scope["root_path"].rstrip("/"))
        url = URL.build(scheme="http", host="localhost", path=path or "/", query_string=request.url.query, encoded=True)
        answer = await self._client.request(
            request.method, url, headers=_relayed(request.headers), data=await request.body(), allow_redirects=False
        )
        return StreamingResponse(_body(answer), answer.status, _relayed(answer.headers))

    async def check_health(self) -> None:
        self._server.require_alive()
        async with self._client.get("http://localhost/health") as answer:
            if not answer.ok:
                raise RuntimeError(await answer.text())

    async def __del__(self) -> None:
        if hasattr(self, "_client"):
            await self._client.close()
            await asyncio.to_thread(self._server.stop)


def build(arguments: Mapping[str, Any]) -> serve.Application:
    """For `serve run` and Serve's config files: `model`, the server's flags, `num_replicas`, `num_cpus`, `num_gpus`."""
    flags = dict(arguments)
    if "model" not in flags:
        raise ValueError("The application needs the argument `model`.")
    replicas = flags.pop("num_replicas", 1)
    resources = {name: float(flags.pop(name)) for name in ("num_cpus", "num_gpus") if name in flags}
    resources.setdefault("num_cpus", int(flags.get("threads", 1)) * int(flags.get("tensor_parallel_size", 1)))
    deployment = Tokenmill.options(  # type: ignore[attr-defined]
        num_replicas=replicas if replicas == "auto" else int(replicas),
        ray_actor_options=resources,
        **({"autoscaling_config": {"target_ongoing_requests": 32}} if replicas == "auto" else {}),
    )
    return deployment.bind(**flags)


def _relayed(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _NOT_RELAYED}


async def _body(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Ray cancels this when the client hangs up, and closing the connection aborts the request."""
    try:
        async for piece in answer.content.iter_any():
            yield piece
    finally:
        answer.close()
