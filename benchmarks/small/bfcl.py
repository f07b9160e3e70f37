"""Cases of the Berkeley Function Calling Leaderboard, and how an answer to one is judged."""

import hashlib
import json
import re
from itertools import permutations

KINDS = ("simple_python", "multiple", "parallel", "parallel_multiple", "irrelevance")
HALVES = ("tuned", "held-out")
TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def load_cases(directory, kind, half):
    lines = (directory / f"{kind}.jsonl").read_text(encoding="utf-8").splitlines()
    hashed = {hashlib.sha256(case["id"].encode()).digest(): case for case in map(json.loads, lines)}
    return [hashed[key] for key in sorted(hashed) if HALVES[key[0] // 128] == half]


def convert_schema(node):
    if not isinstance(node, dict):
        return node
    schema = {key: convert_schema(value) for key, value in node.items() if value != "any"}
    if isinstance(schema.get("type"), str):
        schema["type"] = TYPES.get(schema["type"], schema["type"])
    return schema


def normalize_value(value):
    if isinstance(value, list):
        return list(map(normalize_value, value))
    return re.sub(r"[ ,./\-_*^]", "", value).lower() if isinstance(value, str) else value


def matches_arguments(actual, allowed):
    """`allowed` lists the values that each key may have, with "" for one that may be left out."""
    required_keys = {key for key, values in allowed.items() if "" not in values}
    if not isinstance(actual, dict) or not required_keys <= actual.keys() <= allowed.keys():
        return False
    return all(any(is_equivalent(actual[key], value) for value in allowed[key]) for key in actual)


def is_equivalent(actual, expected):
    if isinstance(expected, dict):
        return matches_arguments(
            actual, {k: v if isinstance(v, list) else [v] for k, v in expected.items()}
        )
    if isinstance(expected, list) and isinstance(actual, list):
        return len(actual) == len(expected) and all(
            map(is_equivalent, actual, expected, strict=True)
        )
    return normalize_value(actual) == normalize_value(expected)


def is_correct(calls, truth):
    return len(calls) == len(truth) and any(
        all(
            name in expected and matches_arguments(actual, expected[name])
            for (name, actual), expected in zip(order, truth, strict=True)
        )
        for order in permutations(calls)
    )
