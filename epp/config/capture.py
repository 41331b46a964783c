"""What is captured. The fields are HyperPod's `dataCapture`, with a folder in place of its bucket."""

from typing import Annotated, Literal

from msgspec import Meta, field

from routing.config.schema import Name, Quantity, Settings

MAX_PAYLOAD_KB = 10_240


class AccessLog(Settings, frozen=True):
    enabled: bool
    prompt_hashes: bool = False  # Our addition: what a replay needs.


class CaptureOption(Settings, frozen=True):
    capture_mode: Literal["Input", "Output"]


class ContentTypes(Settings, frozen=True):
    """Payloads of these types are kept as text, and all others in Base64."""

    json_content_types: tuple[Name, ...] = ("application/json",)
    csv_content_types: tuple[Name, ...] = ()


class Buffer(Settings, frozen=True):
    batch_size: Annotated[int, Meta(ge=1, le=1000)] = 10
    flush_interval_seconds: Annotated[int, Meta(ge=1, le=300)] = 60


class PayloadLimit(Settings, frozen=True):
    max_kb: Annotated[int, Meta(ge=0, le=MAX_PAYLOAD_KB)] = field(default=0, name="maxPayloadSizeKB")

    @property
    def max_bytes(self) -> int:
        return (self.max_kb or MAX_PAYLOAD_KB) * 1024


class Payloads(Settings, frozen=True):
    enabled: bool
    initial_sampling_percentage: Annotated[float, Meta(ge=0, le=100)] = 100
    capture_options: tuple[CaptureOption, ...] = ()  # None listed: both.
    capture_content_type_header: ContentTypes = ContentTypes()
    buffer_config: Buffer = Buffer()
    payload_config: PayloadLimit = PayloadLimit()

    def captures(self, mode: Literal["Input", "Output"]) -> bool:
        return not self.capture_options or CaptureOption(mode) in self.capture_options


class Rotation(Settings, frozen=True):
    """For the access log and for payloads, each."""

    max_file_bytes: Quantity = Quantity(64 * 2**20)
    max_total_bytes: Quantity = Quantity(2**30)

    def __post_init__(self) -> None:
        if not 0 < self.max_file_bytes <= self.max_total_bytes:
            raise ValueError("`maxFileBytes` must be above 0, and no more than `maxTotalBytes`")


class DataCapture(Settings, frozen=True):
    directory: Name
    load_balancer: AccessLog = AccessLog(enabled=False)
    model_pod: Payloads = Payloads(enabled=False)
    rotation: Rotation = Rotation()
