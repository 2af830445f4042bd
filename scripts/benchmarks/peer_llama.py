"""A build of llama.cpp as a peer, through peer_llama.c."""

import ctypes
from typing import Any

import numpy as np

from peer_protocol import Engine, Job, Request, Tokens, serve

MOST_SLOTS = 64


def logprobs(library: ctypes.CDLL, context: ctypes.c_void_p, vocab: int, prompt: list[int]) -> list[float]:
    tokens = np.array(prompt[:-1], np.intc)
    library.all_logits.restype = ctypes.POINTER(ctypes.c_float)
    if not (found := library.all_logits(context, tokens.ctypes, len(tokens))):
        raise SystemExit("llama_decode failed")
    scores = []
    for logits, token in zip(np.ctypeslib.as_array(found, (len(tokens), vocab)), prompt[1:], strict=True):
        shifted = logits - logits.max()
        scores.append(float(shifted[token] - np.log(np.exp(shifted).sum())))
    return scores


def load(model: str, settings: dict[str, Any]) -> Engine:
    library = ctypes.CDLL(settings["library"])
    library.load.restype = library.open_context.restype = ctypes.c_void_p
    weights = ctypes.c_void_p(library.load(model.encode()))
    if not weights:
        raise SystemExit(f"could not load {model}")
    context, size = ctypes.c_void_p(), (0, 0)

    def engine(request: Request) -> Job:
        nonlocal context, size
        prompts, lengths, longest, _ = request
        if size != (needed := (min(len(prompts), MOST_SLOTS), longest)):
            library.close_context(context)
            size = needed
            context = ctypes.c_void_p(library.open_context(weights, *size, settings["threads"], settings["flash"]))
            if not context:
                raise SystemExit("could not make a context")
        if request.scores:
            return lambda: [logprobs(library, context, library.vocabulary(weights), prompt) for prompt in prompts]
        tokens = np.array([prompt + [0] * (longest - len(prompt)) for prompt in prompts], np.intc)
        known = np.array([len(prompt) for prompt in prompts], np.intc)
        wanted = known + np.array(lengths, np.intc)

        def job() -> Tokens:
            if error := library.generate(context, len(prompts), longest, tokens.ctypes, known.ctypes, wanted.ctypes):
                raise SystemExit(f"llama_decode returned {error}")
            return [row[len(prompt) : end].tolist() for row, prompt, end in zip(tokens, prompts, known, strict=True)]

        return job

    return engine


if __name__ == "__main__":
    serve(load)
