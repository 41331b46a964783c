"""Ext-proc messages through betterproto, which checks our own declarations against Envoy's."""

import json

from envoy_data_plane.envoy.config.core.v3 import HeaderMap, HeaderValue, Metadata
from envoy_data_plane.envoy.extensions.filters.http.ext_proc.v3 import ProcessingModeBodySendMode as Mode
from envoy_data_plane.envoy.service.ext_proc.v3 import (
    HttpBody,
    HttpHeaders,
    HttpTrailers,
    ProcessingRequest,
    ProcessingResponse,
    ProtocolConfiguration,
)
from envoy_data_plane.google.protobuf import Struct

DUPLEX = Mode.FULL_DUPLEX_STREAMED
DESTINATION = "x-gateway-destination-endpoint"


def chat_body(*turns, model="llama", **fields):
    """Turns alternate, starting with the user's."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns or ["Hello"])]
    return json.dumps({"model": model, "messages": messages, **fields}).encode()


def with_images(text, *names):
    """A turn for `chat_body`."""
    images = [{"type": "image_url", "image_url": {"url": f"https://images.example/{name}"}} for name in names]
    return [{"type": "text", "text": text}, *images]


def _headers(pairs, end):
    values = [HeaderValue(key=name, raw_value=value.encode()) for name, value in pairs.items()]
    return HttpHeaders(headers=HeaderMap(headers=values), end_of_stream=end)


def _metadata(namespace, key, value):
    return None if value is None else Metadata(filter_metadata={namespace: Struct.from_dict({key: value})})


def _attributes(name, value):
    return {"envoy.filters.http.ext_proc": Struct.from_dict({name: value})} if value else {}


def request_headers(
    path="/v1/chat/completions", headers=None, end=False, mode=DUPLEX, response_mode=None, subset=None, own_envoy=False
):
    """A `mode` of None leaves `protocol_config` out, as an older Envoy does."""
    pairs = {":method": "GET" if end else "POST", ":path": path, "x-request-id": "r1", **(headers or {})}
    modes = {"request_body_mode": mode, "response_body_mode": mode if response_mode is None else response_mode}
    return ProcessingRequest(
        request_headers=_headers(pairs, end),
        protocol_config=None if mode is None else ProtocolConfiguration(**modes),
        metadata_context=_metadata("envoy.lb.subset_hint", f"{DESTINATION}-subset", subset),
        attributes=_attributes("xds.filter_chain_name", own_envoy and "inference-picker"),
    )


def request_body(body, end=True, subset=None):
    return ProcessingRequest(
        request_body=HttpBody(body=body, end_of_stream=end),
        metadata_context=_metadata("envoy.lb.subset_hint", f"{DESTINATION}-subset", subset),
    )


def request_trailers():
    return ProcessingRequest(request_trailers=HttpTrailers(trailers=HeaderMap()))


def response_headers(status=200, content_type="text/event-stream", headers=None, end=False, served=None, details=None):
    return ProcessingRequest(
        response_headers=_headers({":status": str(status), "content-type": content_type, **(headers or {})}, end),
        metadata_context=_metadata("envoy.lb", f"{DESTINATION}-served", served),
        attributes=_attributes("response.code_details", details),
    )


def response_body(body, end=False, served=None):
    return ProcessingRequest(
        response_body=HttpBody(body=body, end_of_stream=end),
        metadata_context=_metadata("envoy.lb", f"{DESTINATION}-served", served),
    )


def response_trailers():
    return ProcessingRequest(response_trailers=HttpTrailers(trailers=HeaderMap()))


class Reply:
    """One ProcessingResponse, flattened."""

    KINDS = [f"{side}_{part}" for side in ("request", "response") for part in ("headers", "body", "trailers")]

    def __init__(self, data):
        self.message = message = data if isinstance(data, ProcessingResponse) else ProcessingResponse.parse(data)
        [self.kind] = [kind for kind in [*self.KINDS, "immediate_response"] if getattr(message, kind) is not None]
        self.status, self.body, self.end, self.streamed = None, None, False, False
        mutation = None
        if immediate := message.immediate_response:
            self.status, self.body, mutation = int(immediate.status.code), immediate.body, immediate.headers
        elif (common := getattr(getattr(message, self.kind), "response", None)) is not None:
            mutation, change = common.header_mutation, common.body_mutation
            if change is not None and change.streamed_response is not None:
                self.streamed = True
                self.body, self.end = change.streamed_response.body, change.streamed_response.end_of_stream
            elif change is not None:
                self.body = change.body
        options = mutation.set_headers if mutation else []
        self.headers = {option.header.key: option.header.raw_value.decode() for option in options}
        self.appended = [option.header.key for option in options if option.append]
        self.removed = list(mutation.remove_headers) if mutation else []
        self.destination = self.headers.get(DESTINATION)
        self.metadata = message.dynamic_metadata.to_dict() if message.dynamic_metadata else {}

    @property
    def error(self):
        return json.loads(self.body)["error"]


def body_of(replies, kind):
    return b"".join(reply.body for reply in replies if reply.kind == kind)


def cut(data, rng, most=8):
    """The bytes in a few pieces, some of them perhaps empty."""
    points = sorted(rng.randint(0, len(data)) for _ in range(rng.randint(0, most)))
    return [data[start:end] for start, end in zip([0, *points], [*points, len(data)], strict=True)]
