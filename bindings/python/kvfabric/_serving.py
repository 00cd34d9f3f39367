"""What the plug-ins for vLLM and SGLang spell alike: settings, addresses, and the labels of metrics."""

from .errors import AbortedError, DeadlineError, Error, MismatchError, MissError, PeerError, ResourceError

# Each with its loopback address.
ANY_HOST = {"0.0.0.0": "127.0.0.1", "::": "::1"}
# The fabric checks these, and reads from the environment those that are not given.
OF_THE_FABRIC = [
    "advertise",
    "key_file",
    "other_key_file",
    "lane",
    "require_encryption",
    "peer_timeout",
    "stall_timeout",
    "link_gbps",
    "coding",
    "streams",
    "tcp_port",
    "advertise_tcp_port",
    "tcp_rails",
    "rdma_devices",
    "rdma_gid_index",
    "rdma_mtu",
    "rdma_traffic_class",
    "rdma_service_level",
]
BUCKETS = [0.0001 * 2**power for power in range(20)]
REASONS = {
    AbortedError: "aborted",
    DeadlineError: "deadline",
    MismatchError: "mismatch",
    MissError: "miss",
    PeerError: "peer",
    ResourceError: "resource",
}


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def has_port(address: str) -> bool:
    return "]:" in address or address.count(":") == 1


def lane_of(rail: str) -> str:
    return rail.partition("/")[0].replace(" ", "_")


def reason_of(error: Error) -> str:
    return REASONS.get(type(error), "other")
