"""The JSON Schema of a settings block. msgspec's own cannot write defaults that are in our units."""

from typing import Any

from msgspec import inspect

from routing.config.schema import Duration, Quantity, to_plain

Schema = dict[str, Any]

_UNITS: dict[type, Schema] = {
    Duration: {"type": ["string", "number"], "description": "Seconds, or a duration like 500ms, 30s or 1h15m."},
    Quantity: {"type": ["string", "integer"], "description": "A count like 4096, 500k, 64Mi or 1Gi."},
}
_NUMBER_LIMITS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def json_schema(settings: type) -> Schema:
    blocks: dict[str, Schema] = {}
    root = _schema(inspect.type_info(settings), blocks)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": blocks}


def _schema(kind: inspect.Type, blocks: dict[str, Schema]) -> Schema:
    def limits(**keywords: str) -> Schema:
        return {keyword: limit for name, keyword in keywords.items() if (limit := getattr(kind, name)) is not None}

    match kind:
        case inspect.Metadata():
            return _schema(kind.type, blocks) | (kind.extra_json_schema or {})
        case inspect.StructType():
            blocks[kind.cls.__name__] = _block(kind, blocks)
            return {"$ref": f"#/$defs/{kind.cls.__name__}"}
        case inspect.UnionType():
            members = [_schema(member, blocks) for member in kind.types if not isinstance(member, inspect.NoneType)]
            return {"anyOf": members} if len(members) > 1 else members[0]
        case inspect.CollectionType():
            sizes = limits(min_length="minItems", max_length="maxItems")
            return {"type": "array", "items": _schema(kind.item_type, blocks), **sizes}
        case inspect.DictType():
            keys = _schema(kind.key_type, blocks)
            values = _schema(kind.value_type, blocks)
            return {"type": "object", "propertyNames": keys, "additionalProperties": values}
        case inspect.StrType():
            return {"type": "string", **limits(min_length="minLength", max_length="maxLength", pattern="pattern")}
        case inspect.IntType() | inspect.FloatType():
            return {"type": "integer" if isinstance(kind, inspect.IntType) else "number", **limits(**_NUMBER_LIMITS)}
        case inspect.BoolType():
            return {"type": "boolean"}
        case inspect.LiteralType():
            return {"enum": list(kind.values)}
        case inspect.CustomType():
            return _UNITS[kind.cls]
        case inspect.AnyType():
            return {}
    raise TypeError(f"no schema is known for {kind}")


def _block(kind: inspect.StructType, blocks: dict[str, Schema]) -> Schema:
    tag = {kind.tag_field: {"const": kind.tag}} if kind.tag_field else {}
    properties = {}
    for field in kind.fields:
        default = {"default": to_plain(field.default)} if isinstance(field.default, str | int | float) else {}
        properties[field.encode_name] = _schema(field.type, blocks) | default
    return {
        **({"description": kind.cls.__doc__} if kind.cls.__doc__ else {}),
        "type": "object",
        "properties": tag | properties,
        "required": [*tag, *(field.encode_name for field in kind.fields if field.required)],
        "additionalProperties": False,
    }
