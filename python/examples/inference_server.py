"""A language model behind HTTP, in workers that may crash.

    python python/examples/inference_server.py --port 8000
    curl 127.0.0.1:8000/score -d 'The cat sat on the mat.'
    curl 127.0.0.1:8000/generate -d 'Once upon a time'

The first run downloads the model, which has 350 MB. Requests for scores that arrive together are
run as one batch, and generated tokens are sent as they come. If a worker dies, only its own
requests fail, and a new worker takes its place. After SIGTERM, those that are under way finish.
"""

import argparse
import json
import os
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

import pickling_queue as pq

LONGEST = 256


class Model:
    """Each worker has one. Only the workers import torch."""

    def __init__(self, name: str) -> None:
        import torch
        import transformers

        torch.set_grad_enabled(False)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name).to(self.device)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def _tokens(self, texts: list[str]) -> Any:
        texts = [self.tokenizer.bos_token + text for text in texts]
        options = {"padding": True, "truncation": True, "max_length": LONGEST}
        return self.tokenizer(texts, return_tensors="pt", **options).to(self.device)

    @pq.batched(max_size=16)
    def score(self, texts: list[str]) -> list[dict[str, Any]]:
        """The logarithm of each text's probability."""
        tokens = self._tokens(texts)
        chances = self.model(**tokens).logits[:, :-1].log_softmax(-1)
        chosen = chances.gather(-1, tokens.input_ids[:, 1:, None])[..., 0]
        scores = (chosen * tokens.attention_mask[:, 1:]).sum(-1).tolist()
        return [{"score": it, "batch": len(texts), "worker": os.getpid()} for it in scores]

    def generate(self, prompt: str, count: int) -> Iterator[dict[str, Any]]:
        ids, past = self._tokens([prompt]).input_ids, None
        for _ in range(count):
            output = self.model(ids, past_key_values=past)
            ids, past = output.logits[:, -1:].argmax(-1), output.past_key_values
            yield {"token": self.tokenizer.decode(ids[0]), "worker": os.getpid()}


def application(service: pq.Service) -> Starlette:
    async def text_of(request: Request) -> str:
        return (await request.body()).decode(errors="replace")

    async def score(request: Request) -> JSONResponse:
        try:
            return JSONResponse(await service.call_async("score", await text_of(request)))
        except (pq.WorkerDied, TimeoutError) as error:
            return JSONResponse({"error": str(error)}, 503)

    async def lines(prompt: str, count: int) -> AsyncIterator[str]:
        try:
            # If the client goes away, this block is left, and the worker stops generating.
            with service.stream("generate", prompt, count) as tokens:
                async for token in tokens:
                    yield json.dumps(token) + "\n"
        except (pq.WorkerDied, TimeoutError) as error:
            yield json.dumps({"error": str(error)}) + "\n"

    async def generate(request: Request) -> StreamingResponse:
        count = min(request.path_params.get("count", 20), LONGEST)
        return StreamingResponse(
            lines(await text_of(request), count), 200, None, "application/jsonl"
        )

    routes = {"/score": score, "/generate": generate, "/generate/{count:int}": generate}
    return Starlette(routes=[Route(*it, methods=["POST"]) for it in routes.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name, or its folder")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    with pq.Service(
        Model, [options.model], workers=options.workers, restart=True, timeout=60
    ) as service:
        service.wait_ready()
        listener = socket.create_server(("127.0.0.1", options.port))
        print(f"listening on port {listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(application(service), log_level="warning")).run([listener])


if __name__ == "__main__":
    main()
