"""Runs llama.cpp's converter, whose path is the first argument, and has it leave out the tokenizer.

Requests come as token ids, and the converter refuses tokenizers that it has not seen before.
"""

import runpy
import sys
from pathlib import Path
from typing import Any


def no_tokenizer(model: Any) -> None:
    model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


def main() -> None:
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    convert = runpy.run_path(sys.argv[0])["main"]
    stock = convert.__globals__["get_model_class"]

    def get_model_class(*args: Any, **kwargs: Any) -> Any:
        family = stock(*args, **kwargs)
        family.set_vocab = no_tokenizer
        family.no_mtp = True  # random models have no draft layers
        return family

    convert.__globals__["get_model_class"] = get_model_class
    convert()


if __name__ == "__main__":
    main()
