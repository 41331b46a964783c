"""Puts the picker's settings in the chart's schema, so that Helm refuses a misspelt one. `make generated` runs it.

Only keys and fixed choices are carried over. The picker also takes numbers as text, and Helm knows fewer patterns.
"""

import json
from pathlib import Path
from typing import Any

from epp.config.json_schema import Schema, json_schema
from epp.config.model import Config

VALUES_SCHEMA = Path(__file__).parent / "chart" / "values.schema.json"
_GENERATED = '  "definitions": '  # The file's last key.


def with_current_settings(text: str) -> str:
    blocks = json_schema(Config)["$defs"]
    definitions = {name: _keys_of(blocks[name]) for name in sorted(blocks)}
    return f"{text.partition(_GENERATED)[0]}{_GENERATED}{json.dumps(definitions, indent=1)}\n}}\n"


def _keys_of(schema: Schema) -> Any:
    if "anyOf" in schema:  # A keyword for objects or lists says nothing of a value of another type.
        shapes = [shape for each in schema["anyOf"] if "enum" not in each and (shape := _keys_of(each)) is not True]
        return {"anyOf": shapes} if len(shapes) > 1 else next(iter(shapes), True)
    if "$ref" in schema:
        return {"$ref": schema["$ref"].replace("$defs", "definitions")}
    if "enum" in schema:
        return {"enum": [*schema["enum"], None]}
    if "properties" in schema:
        properties = {key: _keys_of(value) for key, value in schema["properties"].items()}
        return {"properties": properties, "additionalProperties": False}
    for keyword in "items", "additionalProperties":
        if keyword in schema and (inner := _keys_of(schema[keyword])) is not True:
            return {keyword: inner}
    return True


if __name__ == "__main__":
    VALUES_SCHEMA.write_text(with_current_settings(VALUES_SCHEMA.read_text()))
