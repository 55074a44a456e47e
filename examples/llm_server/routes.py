"""The HTTP side of the server.

POST /generate answers with a line of JSON for each token, and a last line with `done` or `error`.
GET /health answers 200 while requests are taken, and 503 while they are not.
"""

import asyncio
import contextlib
import dataclasses
import json
import socket
import sys
import uuid
from typing import Any

from aiohttp import web

import relight


class Routes:
    def __init__(self, manager: Any, longest: int) -> None:
        self.manager, self.longest = manager, longest

    def application(self) -> web.Application:
        application = web.Application()
        application.router.add_post("/generate", self.generate)
        application.router.add_get("/health", self.health)
        return application

    async def health(self, _: web.Request) -> web.Response:
        health = dataclasses.asdict(relight.health())
        if not self.manager.is_running():
            health |= {"state": "unavailable", "reason": "the engine has stopped"}
        return web.json_response(health, status=503 if health["state"] == "unavailable" else 200)

    async def generate(self, request: web.Request) -> web.StreamResponse:
        try:
            prompt, count = self.parse(await request.read())
        except (ValueError, RecursionError) as error:
            return web.json_response({"error": str(error)}, status=400)
        name, outputs = uuid.uuid4().hex, asyncio.Queue[Any]()
        self.manager.register_result_handler(name, outputs.put_nowait)
        try:
            if self.manager.add_request(prompt, name, max_new_tokens=count, streaming=True) is None:
                return web.json_response({"error": "the engine has stopped"}, status=503)
            return await self.stream(request, outputs)
        except relight.Unavailable as refusal:
            return web.json_response({"error": str(refusal)}, status=503)
        finally:
            # The engine forgets the handler of a request that ends, but not of one that is dropped.
            handlers = self.manager.output_router.result_handlers
            if handlers.pop(name, None):
                self.manager.cancel_request(name)
            # The last tokens of dropped requests gather here.
            while self.manager.get_result(timeout=0):
                pass

    def parse(self, body: bytes) -> tuple[list[int], int]:
        """This lets tokens pass that the model does not have, so that a fault is easy to try."""
        fields = json.loads(body)
        prompt = fields.get("tokens") if isinstance(fields, dict) else None
        if not (isinstance(prompt, list) and prompt and all(is_within(it, 0) for it in prompt)):
            raise ValueError('send {"tokens": [...]}, with at least one whole number from 0')
        count = fields.get("max_new_tokens", 16)
        if not is_within(count, 1) or len(prompt) + count > self.longest:
            raise ValueError(f"ask for at least 1 new token, and at most {self.longest} in all")
        return prompt, count

    async def stream(self, request: web.Request, outputs: asyncio.Queue[Any]) -> web.StreamResponse:
        output, sent = await outputs.get(), 0
        response = web.StreamResponse(status=500 if output.error else 200)
        response.content_type = "application/x-ndjson"
        # The client may leave at any time.
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            while True:
                lines = [{"token": token} for token in output.generated_tokens[sent:]]
                sent += len(lines)
                if output.error:
                    print(f"request {output.request_id} failed: {output.error}", file=sys.stderr)
                    lines.append({"error": output.error.partition("\n")[0]})
                elif output.is_finished():
                    lines.append({"done": True})
                await response.write("".join(json.dumps(line) + "\n" for line in lines).encode())
                if output.is_finished():
                    break
                output = await outputs.get()
        return response


def is_within(number: object, least: int) -> bool:
    """Whether it is a whole number from `least` that the engine's 32 bits can hold."""
    return type(number) is int and least <= number < 1 << 31


def serve(manager: Any, port: int, longest: int) -> None:
    """Runs the engine and the server until Ctrl-C. Port 0 stands for any free one."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        manager.start()
        try:
            print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
            web.run_app(Routes(manager, longest).application(), sock=listener, print=None)
        finally:
            manager.stop(hard_stop=True)
