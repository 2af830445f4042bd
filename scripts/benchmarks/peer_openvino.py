"""OpenVINO GenAI's continuous batching as a peer, in an environment of its own.

By default it picks its own arithmetic, and quantises the KV cache and the weights of large models. Here the settings
decide all three, and the last two are checked.
"""

import functools
import math
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from peer_protocol import Engine, Job, Request, Tokens, serve

BLOCK_TOKENS = 32  # on a CPU
CACHE_BYTES = 2 << 30
ARRIVALS = 2  # for each step, when prefixes are cached


def check_weights(model: str, bits: int | None) -> None:
    """The narrowest weights must have those bits, or with none, at least 16."""
    nodes = openvino.Core().read_model(f"{model}/openvino_model.xml").get_ops()
    weights = [node for node in nodes if node.get_type_name() == "Constant" and math.prod(node.shape) > 1 << 16]
    found = min(node.get_element_type().bitwidth for node in weights)
    if min(found, 16) != (bits or 16):
        raise SystemExit(f"{model} has weights of {found} bits")


def logprobs(pipeline: Any, prompt: Any) -> list[float]:
    handle = pipeline.add_request(0, prompt, genai.GenerationConfig(max_new_tokens=0, echo=True))
    while pipeline.has_non_finished_requests():
        pipeline.step()
    return [score for output in handle.read_all() for score in output.generated_log_probs][1:]


def staggered(pipeline: Any, inputs: list[Any], configs: list[Any]) -> Tokens:
    """It looks for a cached prefix only as a request arrives, so requests that arrive together would share nothing."""
    handles = []
    for i, (prompt, config) in enumerate(zip(inputs, configs, strict=True)):
        handles.append(pipeline.add_request(i, prompt, config))
        if len(handles) % ARRIVALS == 0:
            pipeline.step()
    while pipeline.has_non_finished_requests():
        pipeline.step()
    return [handle.read_all()[0].generated_ids for handle in handles]


def load(model: str, settings: dict[str, Any]) -> Engine:
    check_weights(model, settings["bits"])
    block_bytes = BLOCK_TOKENS * settings["kv_elements"] * getattr(openvino.Type, settings["kv_precision"]).size
    blocks = CACHE_BYTES // block_bytes
    properties = {
        "INFERENCE_PRECISION_HINT": settings["precision"],
        "KV_CACHE_PRECISION": settings["kv_precision"],
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": settings["input_group"],
        "INFERENCE_NUM_THREADS": settings["threads"],
    }

    @functools.cache
    def pipeline_for(prefixes: bool) -> Any:
        scheduler = genai.SchedulerConfig()
        scheduler.num_kv_blocks = blocks
        scheduler.max_num_batched_tokens = max(settings["context"], 4096)
        scheduler.enable_prefix_caching = prefixes
        scheduler.dynamic_split_fuse = prefixes  # it is a little faster without, unless requests trickle in
        return genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)

    def engine(request: Request) -> Job:
        prompts, lengths, _, prefixes = request
        pipeline = pipeline_for(prefixes)
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        if request.scores:
            return lambda: [logprobs(pipeline, prompt) for prompt in inputs]
        configs = [genai.GenerationConfig(max_new_tokens=n, ignore_eos=True, do_sample=False) for n in lengths]

        def job() -> Tokens:
            if prefixes:
                outputs = staggered(pipeline, inputs, configs)
            else:
                outputs = [result.m_generation_ids[0] for result in pipeline.generate(inputs, configs)]
            found, wanted = pipeline.get_metrics().kv_cache_size_in_bytes, blocks * block_bytes
            if found != wanted and settings["plain_kv"]:
                raise SystemExit(
                    f"the KV cache has {found} bytes, and in {settings['kv_precision']} it would have {wanted}"
                )
            return outputs

        return job

    return engine


if __name__ == "__main__":
    serve(load)
