"""Answers under many JSON schemas, greedy and sampled, with and without a drafter.

python scripts/check_schemas.py FOLDER [--count N]

FOLDER has a schema in each .json file, as the folders of JSONSchemaBench do. Every finished answer
must validate with the jsonschema package, and have the tokens of plain decoding.
"""

import argparse
import json
import random
import sys
from collections import Counter
from pathlib import Path

import jsonschema
import referencing

from specjax import Engine, Request, Result, SpecjaxError

PROMPT = "Give one short example of a JSON value."


def usable_schemas(
    engine: Engine, folder: Path, count: int, tally: Counter[str]
) -> dict[Path, str]:
    """The first `count` that compile, in a fixed random order."""
    paths = sorted(folder.rglob("*.json"))
    random.Random(0).shuffle(paths)
    schemas: dict[Path, str] = {}
    for path in paths:
        if len(schemas) == count:
            break
        text = path.read_text("utf-8")
        try:
            engine.prepare(PROMPT, {"json_schema": text}, "the check")
        except SpecjaxError:
            tally["schemas refused"] += 1
        else:
            schemas[path] = text
    tally["schemas answered"] = len(schemas)
    return schemas


def fault_of(schema: str, result: Result, plain: Result) -> str | None:
    if result.token_ids != plain.token_ids:
        return "its tokens are not those of plain decoding"
    if result.finish_reason != "stop":
        return None
    try:
        # With an empty registry, no reference is fetched.
        jsonschema.validate(
            json.loads(result.text), json.loads(schema), registry=referencing.Registry()
        )
    except (ValueError, jsonschema.ValidationError) as error:
        return f"{result.text!r} is invalid: {str(error).splitlines()[0]}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=240)
    parser.add_argument("--max-new-tokens", type=int, default=200)
    arguments = parser.parse_args()

    tally: Counter[str] = Counter()
    engine = Engine(arguments.model)
    schemas = usable_schemas(engine, arguments.folder, arguments.count, tally)
    cases = [(path, temperature) for path in schemas for temperature in (0.0, 1.0)]
    requests = [Request(PROMPT, json_schema=schemas[p], temperature=t) for p, t in cases]
    options = {"chat": True, "seed": 0, "max_new_tokens": arguments.max_new_tokens}
    results = engine.generate(requests, **options)
    plain_results = Engine(arguments.model, drafter=None).generate(requests, **options)

    for (path, temperature), result, plain in zip(cases, results, plain_results, strict=True):
        tally[f"answers that ended with {result.finish_reason!r}"] += 1
        if result.error:
            print(f"{path.name} at temperature {temperature}: {result.error}")
        if fault := fault_of(schemas[path], result, plain):
            tally["faults"] += 1
            print(f"{path.name} at temperature {temperature}: {fault}")
    print(json.dumps({"faults": 0, **tally}, indent=2))
    return 1 if tally["faults"] else 0


if __name__ == "__main__":
    sys.exit(main())
