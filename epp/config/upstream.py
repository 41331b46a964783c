"""What a pool's servers ask of whoever calls them."""

from typing import Annotated, Literal

from routing.config.schema import Name, Settings, matching


class Upstream(Settings, frozen=True):
    api_key_file: Name | None = None
    # Under `epp serve`, whoever can call the ext-proc port can then read the key.
    key_to_remote_proxies: bool = False
    scheme: Literal["http", "https"] = "http"  # Of endpoints that are not written as a URL, such as pods.
    # The Host, and the name to verify, of endpoints that are known only by their IP address.
    server_name: Annotated[str, matching("[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}", "a host name")] | None = None
    ca_file: Name | None = None  # Absent: the system's authorities.
    cert_file: Name | None = None
    key_file: Name | None = None
    insecure_skip_verify: bool = False

    def __post_init__(self) -> None:
        if self.key_file and not self.cert_file:
            raise ValueError("`keyFile` is the key of a `certFile`. An API key goes in `apiKeyFile`")
        if self.ca_file and self.insecure_skip_verify:
            raise ValueError("`insecureSkipVerify` would leave `caFile` unused; keep one")

    @property
    def sets_tls(self) -> bool:
        return bool(self.scheme == "https" or self.ca_file or self.cert_file or self.insecure_skip_verify)
