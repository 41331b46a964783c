"""Envoy's protobuf messages, in their JSON form."""

from typing import Any

Json = dict[str, Any]


def typed(kind: str, /, **fields: object) -> Json:
    return {"@type": f"type.googleapis.com/envoy.{kind}", **fields}


def extension(name: str, kind: str, **fields: object) -> Json:
    return {"name": name, "typed_config": typed(f"extensions.{kind}", **fields)}


def socket_address(host: str, port: int) -> Json:
    return {"socket_address": {"address": host, "port_value": port}}


def metadata_key(namespace: str, key: str) -> Json:
    return {"key": namespace, "path": [{"key": key}]}


def members(cluster_name: str, addresses: list[Json]) -> Json:
    """A ClusterLoadAssignment."""
    endpoints = [{"endpoint": {"address": address}} for address in addresses]
    return {"cluster_name": cluster_name, "endpoints": [{"lb_endpoints": endpoints}]}


def set_header(name: str, value: str) -> Json:
    return {"header": {"key": name, "value": value}, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}


def inline(text: str) -> Json:
    """A DataSource."""
    return {"inline_string": text}


def tls_certificate(chain: Json, key: Json) -> Json:
    return {"certificate_chain": chain, "private_key": key}
