"""Finds what is wrong with a schema, or with a value that is held against one."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema

MAX_PROBLEMS = 10
MAX_PROBLEM_CHARACTERS = 300


def _problems(job: dict[str, Any]) -> Iterator[str]:
    schema = job["schema"]
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    # The default registry would fetch what a $ref names. An empty one can't.
    registry: referencing.Registry[Any] = referencing.Registry()
    validator = kind(schema, registry=registry)
    if "value" in job:
        for error in validator.iter_errors(job["value"]):
            best = jsonschema.exceptions.best_match([error])
            yield f"{best.json_path}: {best.message}"
        return
    kind.check_schema(schema)
    root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
    _follow_references(root, registry.resolver_with_root(root))
    samples: list[Any] = [None, {}, [], ""]
    for sample in samples:  # a $ref that leads straight back to itself shows here
        validator.is_valid(sample)


def _follow_references(resource: referencing.Resource[Any], resolver: Any) -> None:
    if isinstance(resource.contents, dict):
        for keyword in resource.contents.keys() & {"$ref", "$dynamicRef"}:
            resolver.lookup(resource.contents[keyword])
    for inner in resource.subresources():
        _follow_references(inner, resolver.in_subresource(inner))


def _shorten(text: str) -> str:
    half = MAX_PROBLEM_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}"


def problems_in(job: str) -> list[str]:
    """The job is a JSON object with a `schema`, and perhaps a `value`."""
    try:
        found = list(itertools.islice(_problems(json.loads(job)), MAX_PROBLEMS))
    except jsonschema.SchemaError as error:
        found = [f"At {error.json_path}: {error.message}."]
    except referencing.exceptions.Unresolvable as error:
        found = [f"The reference {error.ref!r} is not in the schema. Put its target under $defs."]
    except RecursionError:
        found = ["The schema refers to itself without end, or the value is nested too deeply."]
    except Exception as error:  # the library assumes much of a schema that it has not checked
        found = [f"The schema can't be applied: {error!r}."]
    return [_shorten(problem) for problem in found]
