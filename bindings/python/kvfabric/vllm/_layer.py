"""One of vLLM's caches on one rank, and what kind of bytes it holds."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ._groups import Group

if TYPE_CHECKING:
    from ._mirror import Mirror

# With these, a head's row holds its K and its V, as the dtype says.
DENSE = ("NONE", "FP8_PER_TENSOR")


@dataclass
class Layer:
    name: str
    """vLLM's."""
    spec: Any
    module: Any
    group: Group
    tensor: Any
    """`[pages, heads, rows, elements]`. An attention kernel may cut each of vLLM's blocks into several pages."""
    shared_name: str
    """What peers know it by."""
    is_draft: bool = False
    mirror: "Mirror | None" = None
    packing: str = ""
    """With no mirror, what names the CPU back end's order of a page's elements."""

    @property
    def number(self) -> int | None:
        """The model's, if its name has one."""
        found = re.search(r"(?:^|\.)(\d+)(?:\.|$)", self.name)
        return int(found[1]) if found else None

    @property
    def stack(self) -> str:
        """What it shares with the layers that run before and after it, such as "model.layers."."""
        return re.split(r"(?<![^.])\d+(?![^.])", self.name)[0]

    @property
    def is_attention(self) -> bool:
        return hasattr(self.spec, "kv_quant_mode")

    @property
    def is_dense(self) -> bool:
        """Whether each token has a row of plain K and V."""
        return self.has_rows and self.spec.kv_quant_mode.name in DENSE and self.spec.tokens_per_state == 1

    @property
    def has_rows(self) -> bool:
        """Whether a token's bytes lie in its row alone. Packed formats keep their scales at the end of the page."""
        spec = self.spec
        if not self.is_attention or self.group.is_slot or self.packing or spec.num_head_slots is not None:
            return False
        if spec.tokens_per_state < 1 or hasattr(spec, "components"):
            return False
        if getattr(spec, "cache_role", None) == "indexer" and spec.dtype.itemsize == 1:
            return False
        if spec.kv_quant_mode.is_per_token_head:
            return True
        is_packed = spec.state_content_bytes is not None or spec.kv_quant_mode.name not in DENSE
        return not is_packed and (spec.dtype.is_floating_point or spec.kv_quant_mode.name != "NONE")

    @property
    def has_halves(self) -> bool:
        return self.is_dense and self.spec.head_size == self.spec.head_size_v

    @property
    def halves(self) -> tuple[Any, ...]:
        """K and V, where the fabric reads and writes them."""
        return tuple(self.mirror.plain.unbind(2) if self.mirror else self.tensor.chunk(2, dim=3))
