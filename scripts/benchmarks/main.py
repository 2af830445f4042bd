"""Measure Lockstep beside its peers. Each figure is the median of the rounds, with their range."""

import argparse
from pathlib import Path

import api
import ceilings
import collectives
import embeddings
import family_rows
import family_shapes
import first_token
import handlers
import inputs
import interfaces
import launch
import loading
import models
import monitoring
import perplexity
import precisions
import quantization
import ranks
import report
import schemas
import tables
import tasks
from contenders import MODES
from peers import PEERS

# Each module names its rows in ROWS, and measures those that were chosen in run(rows, args).
MODULES = (
    ceilings,
    models,
    family_rows,
    quantization,
    perplexity,
    first_token,
    ranks,
    embeddings,
    schemas,
    inputs,
    tables,
    interfaces,
    api,
    loading,
    handlers,
    collectives,
    launch,
    tasks,
    monitoring,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", type=Path, required=True, help="the binary")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
    parser.add_argument("--rows", nargs="+", choices=[row for m in MODULES for row in m.ROWS], default=["batch"])
    parser.add_argument("--dtypes", nargs="+", choices=models.DTYPES, default=list(models.DTYPES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="of the rows that generate")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES[:2], help="of Transformers")
    families = list(family_shapes.FAMILIES)
    parser.add_argument("--families", nargs="+", choices=families, default=families, help="of that row")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="of the prompts")
    parser.add_argument("--json", type=Path, metavar="FILE", help="add the figures to this file, which chart.py draws")
    parser.add_argument(
        "--prepare", action="store_true", help="only install the peers, and have each convert and load its models"
    )
    lossy = parser.add_argument_group(
        "the quantised rows and perplexity", "With an empty --peers, Lockstep runs alone."
    )
    sizes, widths = precisions.SIZES, precisions.WIDTHS
    lossy.add_argument("--sizes", nargs="+", choices=sizes, default=sizes, help="SmolLM2 twice, and random weights")
    lossy.add_argument("--widths", nargs="+", type=int, choices=widths, default=widths, help="bits of a weight")
    lossy.add_argument("--precisions", nargs="+", choices=precisions.PRECISIONS, help="of Lockstep")
    parser.add_argument("flags", nargs="*", help="more flags for lockstep run, after --")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.json:
        report.save(args.json)  # a file that cannot be written should not cost a whole run

    for module in [models, family_rows, quantization, perplexity] if args.prepare else MODULES:
        if rows := [row for row in args.rows if row in module.ROWS]:
            try:
                module.run(rows, args)
            finally:
                if args.json:
                    report.save(args.json)


if __name__ == "__main__":
    main()
