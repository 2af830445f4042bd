"""What the HTTP API costs the host beside `run`, on the same requests and a model that costs next to nothing.

A figure is the processor time of the server and its worker, which the client's own speed does not affect.
"""

import argparse
import asyncio
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from inputs import descendants
from interfaces import FLAGS, Body, batch_file, chat, work_seconds
from report import spread
from synthetic import SMALL_VOCABULARY, Prose, tiny_model
from tasks import Server, serving

ROWS = ("api",)
CLIENTS = 256
CHAT = "/v1/chat/completions"
EMBEDDER = Path(__file__).resolve().parents[2] / "testdata" / "embedders" / "bert-mean"


async def post(server: Server, path: str, bodies: list[Body], clients: int = CLIENTS) -> list[float]:
    """Sends requests over some connections, and returns the seconds to the first byte of each response."""
    host, port = server.address.split(":")
    unsent, waits = iter(bodies), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection(host, int(port), limit=1 << 26)
        for body in unsent:
            text = json.dumps(body)
            head = f"POST {path} HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {server.token}\r\n"
            start = time.perf_counter()
            writer.write(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())
            header = await reader.readuntil(b"\r\n\r\n")
            waits.append(time.perf_counter() - start)
            answer = await reader.readuntil(b"\r\n0\r\n\r\n" if b"chunked" in header else b"\n")
            if b" 200 " not in header or (body.get("stream") and b"data: [DONE]" not in answer):
                raise SystemExit(f"{path}: {answer[-500:].decode()}")
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return waits


def batch(server: Server, path: str, bodies: list[Body]) -> None:
    """Uploads a file, waits for its batch, and downloads the output."""
    fields = {'name="purpose"': "batch", 'name="file"; filename="in.jsonl"': batch_file(bodies, path)}
    form = "".join(f"--b\r\nContent-Disposition: form-data; {key}\r\n\r\n{text}\r\n" for key, text in fields.items())
    file = json.loads(server.send("/v1/files", form + "--b--\r\n", "multipart/form-data; boundary=b"))
    job = server.call("/v1/batches", {"input_file_id": file["id"], "endpoint": path, "completion_window": "24h"})
    while job["status"] not in ("completed", "failed"):
        time.sleep(0.05)
        job = server.call(f"/v1/batches/{job['id']}")
    if job["request_counts"]["completed"] != len(bodies):
        raise SystemExit(f"a batch failed: {job}")
    server.send(f"/v1/files/{job['output_file_id']}/content", None, "")


WAYS: dict[str, Callable[[Server, str, list[Body]], object]] = {
    "in a batch": batch,
    "one by one": lambda server, path, bodies: asyncio.run(post(server, path, bodies)),
    "streamed": lambda server, path, bodies: asyncio.run(post(server, path, [b | {"stream": True} for b in bodies])),
}


def children_seconds() -> float:
    """The processor time of this process's living descendants."""
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in descendants(os.getpid())]
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def compare(args: argparse.Namespace, server: Server, model: Path, path: str, bodies: list[Body]) -> None:
    direct = [work_seconds(args.lockstep, model, [bodies[0], *bodies])[0] for _ in range(args.rounds)]
    seconds = {"through run": direct}
    for way, send in WAYS.items():
        for _ in range(args.rounds if way != "streamed" or path == CHAT else 0):
            before = children_seconds()
            send(server, path, bodies)
            seconds.setdefault(way, []).append(children_seconds() - before)
    for way, each in seconds.items():
        print(f"    {way}: {spread([1e6 * s / len(bodies) for s in each])}", flush=True)


def run(_rows: list[str], args: argparse.Namespace) -> None:
    model, prose = tiny_model(SMALL_VOCABULARY, args.seed), Prose(args.seed)
    print(f"api: microseconds a request; {CLIENTS} clients send them one by one", flush=True)
    with serving(args.lockstep, f"--model={model}", *FLAGS) as server:
        waits = asyncio.run(post(server, CHAT, [chat(prose(20), 8, stream=True) for _ in range(100)], clients=1))
        print(f"  a lone client's first token comes after {1e3 * statistics.median(waits):.1f} ms")
        for requests, tokens in ((2000, 20), (500, 200)):
            print(f"  {requests:,} chats of 20 words, {tokens} tokens out")
            compare(args, server, model, CHAT, [chat(prose(20), tokens) for _ in range(requests)])
    with serving(args.lockstep, f"--model={EMBEDDER}", *FLAGS) as server:
        bodies = [{"input": prose(10), "truncate_prompt_tokens": -1} for _ in range(2000)]
        asyncio.run(post(server, "/v1/embeddings", bodies[:1], clients=1))  # waits for the worker
        print(f"  {len(bodies):,} embeddings of 10 words")
        compare(args, server, EMBEDDER, "/v1/embeddings", bodies)
