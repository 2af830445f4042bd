"""vLLM's CPU build as a peer, in an environment of its own."""

from typing import Any

from vllm import LLM, SamplingParams

from peer_protocol import Engine, Job, Request, serve


def load(model: str, settings: dict[str, Any]) -> Engine:
    llm = LLM(
        model,
        dtype=settings["dtype"],
        skip_tokenizer_init=True,
        max_model_len=settings["context"],
        kv_cache_memory_bytes=2 << 30,
    )

    def engine(request: Request) -> Job:
        prompts, lengths, _, _ = request
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False) for n in lengths]
        return lambda: [list(each.outputs[0].token_ids) for each in llm.generate(inputs, params, use_tqdm=False)]

    return engine


if __name__ == "__main__":
    serve(load)
