"""Checks requests and replies against RunPod's OpenAPI file, where a copy lies beside the checkout."""

import json
import re
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator

_FILE = Path(__file__).parents[3] / "shared/specs/runpod-v2.json"
_NEWER_THAN_THE_FILE = ("/v2/billing/balance", "/graphql")


@cache
def _spec():
    return json.loads(_FILE.read_text()) if _FILE.exists() else None


def _resolve(node):
    while "$ref" in node:
        _, *keys = node["$ref"].split("/")
        node = _spec()
        for key in keys:
            node = node[key]
    return node


def _errors(schema, value):
    validator = Draft202012Validator({"components": _spec()["components"], "allOf": [schema]})
    return [f"{error.json_path}: {error.message[:200]}" for error in validator.iter_errors(value)]


def _operation(method, path):
    for template, item in _spec()["paths"].items():
        if re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", template), path):
            return item.get(method.lower())
    return None


def request_errors(method, path, query, body):
    if not _spec() or path in _NEWER_THAN_THE_FILE:
        return []
    if not (operation := _operation(method, path)):
        return [f"there is no {method} {path}"]
    known = {each["name"]: _resolve(each["schema"]) for each in map(_resolve, operation.get("parameters", []))}
    errors = [f"unknown parameter {name}" for name in query.keys() - known.keys()]
    for name in query.keys() & known.keys():
        read = {"integer": int, "array": lambda text: text.split(",")}.get(known[name].get("type"), str)
        errors += _errors(known[name], read(query[name]))
    if "requestBody" in operation:
        errors += _errors(operation["requestBody"]["content"]["application/json"]["schema"], body)
    return errors


def reply_errors(method, path, status, body):
    operation = _spec() and path not in _NEWER_THAN_THE_FILE and _operation(method, path)
    if not operation or status >= 300 or not isinstance(body, dict):
        return []
    return _errors(_resolve(operation["responses"][str(status)])["content"]["application/json"]["schema"], body)
