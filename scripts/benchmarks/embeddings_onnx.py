"""ONNX Runtime as a peer, in an environment of its own. It answers each batch size on stdin with the seconds it took.

Arguments: the model's folder, a JSON list of texts, the file for their embeddings, and the number of threads.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


def main() -> None:
    folder, source, out, threads = sys.argv[1:]
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx", options, ["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    texts = json.loads(Path(source).read_text())

    for line in sys.stdin:
        size, start = int(line), time.perf_counter()
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, pooled = sorted(range(len(texts)), key=lambda i: -len(tokens[i])), []
        for first in range(0, len(order), size):
            batch = [tokens[i] for i in order[first : first + size]]
            ids = np.array([row + [0] * (len(batch[0]) - len(row)) for row in batch])
            mask = (ids > 0).astype(np.int64)
            states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            sums = (mask[:, None, :].astype(np.float32) @ states)[:, 0]
            pooled.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        seconds = time.perf_counter() - start
        np.save(out, np.concatenate(pooled)[np.argsort(order)])
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
