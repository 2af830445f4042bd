"""Record what Transformers' Jinja2 environment renders, for the tests of text/jinja.

python scripts/reference/jinja_cases.py text/jinja/testdata/cases.json
python scripts/reference/jinja_cases.py cases.json --seed 1 --count 100000
"""

import argparse
import json
import random
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template

from jinja_probes import PROBES, VARIABLES
from jinja_random import Generator


def render(source: str) -> dict[str, Any]:
    """Return a case with the template's text, or with the name of its error."""
    try:
        text = _compile_jinja_template(source).render(**deepcopy(VARIABLES))  # a failing indent changes a list
        text.encode()
    except Exception as error:  # noqa: BLE001 (a template can raise any of Python's errors)
        return {"source": source, "error": type(error).__name__}
    return {"source": source, "text": text}


def generated(seed: int, count: int) -> list[dict[str, Any]]:
    """Return random cases. Most random templates fail, so only some of those are kept."""
    rng = random.Random(seed)
    generator = Generator(rng)
    cases: list[dict[str, Any]] = []
    while len(cases) < count:
        case = render(generator.template())
        text = case.get("text", "")
        if len(text) > 1000 or " at 0x" in text.lower():  # an object's address differs from run to run
            continue
        if "text" in case or rng.random() < 0.3:
            cases.append(case)
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=1500, help="random templates")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # Python warns about the code that Jinja2 makes of odd templates
    parts = [f'"variables": {json.dumps(VARIABLES)}']
    for name, cases in {"probes": map(render, PROBES), "generated": generated(args.seed, args.count)}.items():
        parts.append(f'"{name}": [\n' + ",\n".join(map(json.dumps, cases)) + "\n]")
    args.out.write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    main()
