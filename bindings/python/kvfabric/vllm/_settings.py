"""The connector's part of `kv_connector_extra_config`."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from vllm.logger import init_logger

from .._serving import ANY_HOST, OF_THE_FABRIC, has_port, with_port
from ..errors import ArgumentError
from ._data_parallel import SIZES

logger = init_logger("vllm.kvfabric")
OWN: dict[str, type] = {
    "host": str,
    "port": int,
    "control_port": int,
    "advertise_port": int,
    "advertise_control_port": int,
    "model": str,
    "draft_model": str,
    "store": str,
    "layerwise": bool,
    "mirror": bool,
    "extensible_cache": bool,
    "lease": float,
    "load_timeout": float,
}
# The first of each port's variables that is set is its default.
PORT_VARIABLES = {
    "port": ["KVFABRIC_PORT"],
    "control_port": ["KVFABRIC_CONTROL_PORT", "VLLM_MOONCAKE_BOOTSTRAP_PORT"],
}


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 0
    control_port: int = 0
    advertise_port: int = 0
    advertise_control_port: int = 0
    model: str = ""
    draft_model: str = ""
    store: str = ""
    layerwise: bool = True
    mirror: bool = True
    extensible_cache: bool = False
    lease: float = 120.0
    load_timeout: float = 60.0
    network: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, extra: dict[str, Any]) -> "Settings":
        if secret := next((name for name in ("key", "other_key") if name in extra), None):
            raise ArgumentError(
                f"vLLM logs the connector's settings, so give the key as KVFABRIC_{secret.upper()}, or as {secret}_file"
            )
        # They may be meant for vLLM itself, or be left from another connector.
        if unknown := sorted(extra.keys() - {*OWN, *OF_THE_FABRIC, SIZES}):
            logger.warning_once("The kvfabric connector has no setting %s, and ignores it", ", ".join(unknown))
        given = {name: checked(name, extra[name]) for name in OWN if name in extra}
        if host := os.environ.get("KVFABRIC_HOST") or os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST"):
            given.setdefault("host", host)
        for name, variables in PORT_VARIABLES.items():
            if port := next(filter(None, map(os.environ.get, variables)), None):
                given.setdefault(name, checked(name, int(port) if port.isdecimal() else port))
        settings = cls(**given, network={name: extra[name] for name in OF_THE_FABRIC if name in extra})
        advertised = str(settings.value("advertise") or "")
        if settings.host in ANY_HOST and not advertised:
            raise ArgumentError(
                f"nobody can dial {settings.host}; give the connector this host's address, or advertise it"
            )
        if has_port(advertised):
            raise ArgumentError(
                f"the connector's advertise is {advertised!r}; give a host, and the first rank's port as advertise_port"
            )
        for name in ("port", "control_port"):
            if getattr(settings, f"advertise_{name}") and not getattr(settings, name):
                raise ArgumentError(f"the connector's advertise_{name} needs a fixed port behind it; give it {name}")
        return settings

    def value(self, name: str) -> Any:
        """One of the fabric's settings, from wherever it will get it."""
        return self.network.get(name, os.environ.get(f"KVFABRIC_{name.upper()}"))

    def for_worker(self, number: int) -> "Settings":
        """Each of a server's workers takes the ports after those of the one before."""
        network = dict(self.network)
        for name in ("tcp_port", "advertise_tcp_port"):
            if str(first := self.value(name)).isdecimal():
                network[name] = int(first) + number
        outer = self.advertise_port and self.advertise_port + number
        return replace(self, port=self.port and self.port + number, advertise_port=outer, network=network)

    def for_device(self, number: int) -> "Settings":
        """A worker's second fabric only dials, so any port will do."""
        return self if number == 0 else replace(self, port=0, advertise_port=0)

    @property
    def advertised_host(self) -> str:
        return str(self.value("advertise") or self.host).strip("[]")

    @property
    def of_fabric(self) -> dict[str, Any]:
        outer = {"advertise": with_port(self.advertised_host, self.advertise_port)} if self.advertise_port else {}
        return self.network | {"listen": with_port(self.host, self.port)} | outer


def checked(name: str, value: object) -> Any:
    kind = OWN[name]
    if kind is float and not (isinstance(value, int | float) and type(value) is not bool and 0 < value <= 86_400):
        raise ArgumentError(f"the connector's {name} is {value!r}, but must be a number above 0 and at most 86400")
    if kind is int and not (type(value) is int and 0 <= value < 1 << 16):
        raise ArgumentError(f"the connector's {name} is {value!r}, but must be a whole number from 0 to 65535")
    if kind is not float and type(value) is not kind:
        raise ArgumentError(f"the connector's {name} is {value!r}, but must be a {kind.__name__}")
    return value
