"""Takes the place of CANN's host library behind `asc.lib.host`. Its tilings are legal, but are not CANN's."""

from collections.abc import Callable
from enum import Enum
from types import SimpleNamespace
from typing import Any

from asc.lib.host import wrappers

from ascmm.arithmetic import ceil_div, round_up
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS, chip

BASE_EDGE = 128  # two such blocks of sums fit UB, where a kernel may ask for them
ELEMENT_BYTES = {"DT_FLOAT": 4, "DT_INT8": 1, "DT_INT4": 1}  # the others have 2
TILERS = ("MatmulApiTiling", "MultiCoreMatmulTiling", "BatchMatmulTiling")
ENUMS = ("CubeFormat", "DataType", "DequantType", "MatrixMadType", "MatrixTraverse", "ScheduleType", "TPosition")


class Tiler:
    """MatmulApiTiling and its two siblings. As there, a method gives 0 for success, and a size of -1 is left open."""

    tilings = 0  # made so far

    def __init__(self, soc: str = "Ascend910B1") -> None:
        self._chip, self._cores, self._element_bytes, self._bias, self._order = chip(soc), 1, 2, False, 0
        self._shape = self._single = self._fixed = self._base = [-1, -1, -1]
        self._whole: list[int] = []
        self._grid = [1, 1]

    def __getattr__(self, name: str) -> Callable[..., int]:
        """The other settings guide CANN's search, and leave what is legal as it is."""
        if not name.startswith(("set_", "enable_")):
            raise AttributeError(f"the tiler of `ascmm run` has no {name}")
        return lambda *args, **kwargs: 0

    def set_a_type(self, pos: Enum, type: Enum, data_type: Enum, is_trans: bool = False) -> int:
        return self._set(_element_bytes=ELEMENT_BYTES.get(data_type.name, 2))

    def set_dim(self, dim: int) -> int:
        return self._set(_cores=dim)

    def enable_bias(self, is_bias_in: bool = False) -> int:
        return self._set(_bias=is_bias_in)

    def set_traverse(self, traverse: Enum) -> int:
        return self._set(_order=int(traverse.name == "FIRSTN"))

    def set_shape(self, m: int, n: int, k: int) -> int:
        return self._set(_shape=[m, n, k])

    def set_org_shape(self, *sizes: int, **named: int) -> int:
        m, n, k_a, *k_b = *sizes, *(named[name] for name in sorted(named, key=lambda name: (name[4] == "k", name)))
        return self._set(_whole=[m, n, k_a, *(k_b or [k_a])])

    def set_single_shape(self, single_m_in: int = -1, single_n_in: int = -1, single_k_in: int = -1) -> int:
        return self._set(_single=[single_m_in, single_n_in, single_k_in])

    def set_fix_split(self, base_m_in: int = -1, base_n_in: int = -1, base_k_in: int = -1) -> int:
        """It ignores `base_k_in`, as CANN does."""
        if any(edge > 0 and edge % FRACTAL_ROWS for edge in (base_m_in, base_n_in)):
            return -1
        return self._set(_fixed=[base_m_in, base_n_in, -1])

    def get_base_m(self) -> int:
        return self._base[0]

    def get_base_n(self) -> int:
        return self._base[1]

    def get_base_k(self) -> int:
        return self._base[2]

    def get_single_shape(self) -> tuple[int, ...]:
        return tuple(self._single)

    def get_core_num(self) -> tuple[int, ...]:
        return self._grid[0] * self._grid[1], *self._grid

    def get_tiling(self, tiling: Any) -> int:
        whole = self._whole or [*self._shape, self._shape[2]]
        m, n, k = (size if size > 0 else other for size, other in zip(self._shape, whole, strict=False))
        if min(m, n, k, self._cores) < 1:
            return -1
        base_m, base_n = self._base_block(m, n)
        unit = max(FRACTAL_ROWS, BLOCK_BYTES // self._element_bytes)
        deepest = self._chip.l0a_bytes // (2 * round_up(max(base_m, base_n), unit) * self._element_bytes)
        base_k = min(deepest // unit * unit, round_up(k, unit))
        too_wide = self._bias and 4 * base_n > self._chip.bias_table_bytes
        if not base_k or too_wide or 4 * base_m * base_n > self._chip.l0c_bytes:
            return -1
        regions = (
            (_share(m, base_m, down), _share(n, base_n, self._cores // down), k) for down in range(1, self._cores + 1)
        )
        smallest = min(regions, key=lambda region: (region[0] * region[1], region[0] + region[1]))
        self._single = [given if given > 0 else size for given, size in zip(self._single, smallest, strict=True)]
        self._base, self._grid = [base_m, base_n, base_k], [ceil_div(m, self._single[0]), ceil_div(n, self._single[1])]

        fields = dict(zip(("m", "n", "k_a", "k_b"), whole, strict=True))
        for side, single, base in zip("mnk", self._single, self._base, strict=True):
            fields |= {f"single_core_{side}": single, f"base_{side}": base}
        fields |= dict.fromkeys(("step_m", "step_n", "step_k_a", "step_k_b", "db_l0c"), 1)
        fields |= dict.fromkeys(("depth_a1", "depth_b1", "db_l0a", "db_l0b"), 2)
        fields |= {"used_core_num": min(self._cores, self.get_core_num()[0]), "is_bias": int(self._bias)}
        fields |= {"share_l1_size": self._chip.l1_bytes, "share_l0c_size": self._chip.l0c_bytes}
        for name, value in (fields | {"iterate_order": self._order}).items():
            setattr(tiling, name, value)
        Tiler.tilings += 1
        return 0

    def _base_block(self, m: int, n: int) -> list[int]:
        """An edge that is not fixed divides its side if it can, as many kernels have no code for a ragged block."""
        edges = []
        for size, single, fixed, other in zip((m, n), self._single, self._fixed, self._fixed[1::-1], strict=False):
            size = round_up(single if single > 0 else size, FRACTAL_ROWS)
            most = min(BASE_EDGE, size, self._chip.l0c_bytes // (4 * max(other, 1)) // FRACTAL_ROWS * FRACTAL_ROWS)
            dividing = (edge for edge in range(most, most // 4, -FRACTAL_ROWS) if size % edge == 0)
            edges.append(fixed if fixed > 0 else next(dividing, max(most, FRACTAL_ROWS)))
        return edges

    def _set(self, **settings: Any) -> int:
        vars(self).update(settings)
        return 0


def _share(size: int, edge: int, parts: int) -> int:
    """The length of one part, if a side is cut into at most so many parts of whole base blocks."""
    return min(size, round_up(ceil_div(size, parts), edge))


def host_library() -> SimpleNamespace:
    """The classes that `asc.lib.host` looks up by name. A platform is only the name of its chip."""
    enums = {name: Enum(name, list(type.__getattribute__(vars(wrappers)[name], "__annotations__"))) for name in ENUMS}
    tilers = {name: type(name, (Tiler,), {}) for name in TILERS}
    platforms = SimpleNamespace(get_instance=lambda soc="Ascend910B1": soc)
    settings = type("MatmulConfigParams", (), {"__init__": lambda *args, **kwargs: None})
    return SimpleNamespace(**enums, **tilers, PlatformAscendCManager=platforms, MatmulConfigParams=settings)
