"""Use a server through the official openai client: openai_client.py URL CHATS.jsonl OUT.jsonl.

It writes the output of a batch of the chats to OUT.jsonl, and checks the rest itself. OPENAI_API_KEY has the key.
"""

import json
import sys
import time
from pathlib import Path

import openai
from openai.types import Batch

PATIENCE = 600  # seconds


def start(client: openai.OpenAI, content: bytes) -> Batch:
    file = client.files.create(file=("chats.jsonl", content), purpose="batch")
    assert client.files.retrieve(file.id).bytes == len(content)
    assert client.files.content(file.id).content == content
    return client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h", metadata={"by": "a test"}
    )


def follow(client: openai.OpenAI, batch: Batch, status: str) -> Batch:
    deadline = time.monotonic() + PATIENCE
    while batch.status != status:
        assert time.monotonic() < deadline, batch
        assert batch.status not in ("failed", "completed", "cancelled"), batch
        time.sleep(0.05)
        batch = client.batches.retrieve(batch.id)
    return batch


def main(url: str, chats: Path, out: Path) -> None:
    # With strict validation, every response must fit the client's own types.
    client = openai.OpenAI(base_url=url + "/v1", max_retries=0, timeout=PATIENCE, _strict_response_validation=True)
    model = next(iter(client.models.list())).id
    assert client.models.retrieve(model).id == model
    requests = [json.loads(line) for line in chats.read_text().splitlines()]

    whole = follow(client, start(client, chats.read_bytes()), "completed")
    assert whole.request_counts
    assert (whole.request_counts.total, whole.request_counts.completed) == (len(requests), len(requests))
    assert whole.output_file_id
    assert (whole.error_file_id, whole.metadata) == (None, {"by": "a test"})
    client.files.content(whole.output_file_id).write_to_file(out)

    # Nothing serves this batch's model, so it cannot end before it is cancelled.
    idle = {"model": "unserved", "messages": [{"role": "user", "content": "Hi"}]}
    ids = [str(i) for i in range(1500)]
    lines = [json.dumps({"custom_id": i, "method": "POST", "url": "/v1/chat/completions", "body": idle}) for i in ids]
    cancelled = follow(client, start(client, "\n".join(lines).encode()), "in_progress")
    cancelled = follow(client, client.batches.cancel(cancelled.id), "cancelled")
    assert cancelled.error_file_id
    errors = [json.loads(line) for line in client.files.content(cancelled.error_file_id).text.splitlines()]
    assert [(e["custom_id"], e["error"]["code"]) for e in errors] == [(i, "batch_cancelled") for i in ids]

    failed = follow(client, start(client, f"{lines[0]}\n{lines[0]}".encode()), "failed")
    assert failed.errors
    assert [(e.code, e.line) for e in failed.errors.data or []] == [("duplicate_custom_id", 2)]
    assert [b.id for b in client.batches.list(limit=1)] == [failed.id, cancelled.id, whole.id]
    assert client.files.delete(whole.input_file_id).deleted
    assert len([client.files.delete(file.id) for file in client.files.list(limit=2)]) == 4
    assert not list(client.files.list())

    once = {"Idempotency-Key": "once"}
    first, again = (client.files.create(file=("a", b"{}"), purpose="batch", extra_headers=once) for _ in range(2))
    assert first.id == again.id
    try:
        client.files.create(file=("a", b"[]"), purpose="batch", extra_headers=once)
    except openai.ConflictError:
        pass
    else:
        raise AssertionError("another file was taken under the same key")

    # The first chat is greedy, so it has one answer however it is asked.
    want = json.loads(out.read_text().split("\n")[0])["response"]["body"]["choices"][0]["message"]["content"]
    body = requests[0]["body"]
    assert client.chat.completions.create(model=model, **body).choices[0].message.content == want
    chunks = list(
        client.chat.completions.create(model=model, stream=True, stream_options={"include_usage": True}, **body)
    )
    assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == want
    assert len(chunks) > 2
    assert chunks[-1].usage.completion_tokens > 0

    for caller, changes, expected in (
        (client.with_options(api_key="wrong"), {}, openai.AuthenticationError),
        (client, {"model": "gpt-4"}, openai.NotFoundError),
        (client, {"temperature": -1}, openai.BadRequestError),
        (client, {"model": "unserved"}, openai.InternalServerError),
    ):
        try:
            caller.chat.completions.create(**{"model": model} | body | changes)
        except expected:
            continue
        raise AssertionError(f"no {expected.__name__}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
