"""A stand-in for vLLM 0.35's OpenAI server, on plain transformers, with a score route.

As in its source: adapters are read from a path when they are loaded, loading answers in plain
text, an unknown model is a 404, and log-probs come before the temperature unless it is told.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import peft
import torch

from tests.support import tiny


class Stock:
    def __init__(self, make_model=tiny.make_model, processed=False, tokenizer=None):
        self.make_model, self.processed = make_model, processed
        self.tokenizer = tokenizer or tiny.make_tokenizer()
        self.models, self.calls = {"base": make_model()}, []
        self.before = lambda route: None  # may give a status to fail with

    def answer(self, route, body):
        self.calls.append((route, body))
        if status := self.before(route):
            return status, {"error": {"message": "no"}}
        if route == "/v1/models":
            return 200, {"data": [{"id": name} for name in self.models]}
        if route == "/score":
            return 200, {"scores": list(map(len, body["messages"]))}
        if route == "/v1/load_lora_adapter":
            self.models[body["lora_name"]] = peft.PeftModel.from_pretrained(
                self.make_model(), body["lora_path"]
            )
        elif body.get("model", body.get("lora_name")) not in self.models:
            return 404, {"error": {"message": "The model does not exist."}}
        elif route == "/v1/unload_lora_adapter":
            del self.models[body["lora_name"]]
        else:
            return 200, {"choices": [self._choice(body, n) for n in range(body.get("n", 1))][::-1]}
        return 200, "Success"

    @torch.no_grad()
    def _choice(self, body, index):
        model, prompt = self.models[body["model"]], body["prompt"]
        prompt = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        prompt = prompt[0] if isinstance(prompt[0], list) else prompt
        random = torch.Generator().manual_seed((body.get("seed") or 0) + index)
        ids, log_probs, stops = [], [], {tiny.EOS, *body.get("stop_token_ids", [])}
        while len(ids) < body["max_tokens"] and not stops.intersection(ids):
            raw = model(torch.tensor([prompt + ids])).logits[0, -1]
            logits = raw / body.get("temperature", 1)
            if body.get("top_k", -1) > 0:
                logits[logits < logits.topk(body["top_k"]).values[-1]] = -torch.inf
            ids.append(torch.multinomial(logits.softmax(0), 1, generator=random).item())
            log_probs.append((logits if self.processed else raw).log_softmax(0)[ids[-1]].item())
        choice = {"index": index, "finish_reason": "stop" if ids[-1] in stops else "length"}
        choice["logprobs"] = {"token_logprobs": log_probs} if "logprobs" in body else None
        if body.get("return_token_ids"):
            choice |= {"token_ids": ids, "prompt_token_ids": prompt}
        if (rivals := body.get("prompt_logprobs")) is not None:
            tables = model(torch.tensor([prompt])).logits[0].log_softmax(1)
            choice["prompt_logprobs"] = [None] + [
                {
                    id: {"logprob": table[id].item()}
                    for id in (own, *table.topk(rivals).indices.tolist())
                }
                for own, table in zip(prompt[1:], tables, strict=False)
            ]
        return choice


@contextmanager
def running(stock):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            stock.key = self.headers.get("Authorization")
            status, answer = stock.answer(self.path, json.loads(sent or "null"))
            self.send_response(status)
            self.end_headers()
            self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(HTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
