"""A device's memory: allocations in the order of their making, with the oldest evicted first."""

from typing import Any

from met.executor.protocol import DeviceError, Profile, Value
from met.formats import ceil_div


class Pool:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._pinned: dict[int, tuple[Value, Any]] = {}
        self._evictable: dict[int, tuple[Value, Any]] = {}  # oldest first
        self._evicted: set[int] = set()
        self._made = self._used_bytes = self._pinned_bytes = 0
        self.segments = 0

    @property
    def live(self) -> int:
        return len(self._pinned) + len(self._evictable)

    @property
    def evictions(self) -> int:
        return len(self._evicted)

    def make_room(self, site: str, *sizes_bytes: int) -> None:
        """Evict until allocations of these sizes fit together. If they never could, evict none."""
        profile, wanted_bytes = self._profile, sum(sizes_bytes)
        if wanted_bytes > profile.resident_bytes - self._pinned_bytes:
            raise DeviceError(
                site,
                f"out of memory: {wanted_bytes:,} bytes do not fit beside the "
                f"{self._pinned_bytes:,} that are pinned, in {profile.resident_bytes:,}",
                "use a device with more memory, a smaller format or fewer tokens",
            )
        if max(sizes_bytes) > profile.binding_bytes:
            raise DeviceError(
                site,
                f"{max(sizes_bytes):,} bytes exceed the largest binding, {profile.binding_bytes:,}",
                "use fewer tokens, or a profile with a larger binding",
            )
        while self._used_bytes + wanted_bytes > profile.resident_bytes:
            oldest, _ = next(iter(self._evictable.values()))
            self.release(oldest)
            self._evicted.add(oldest.allocation)

    def allocate(
        self, site: str, data: Any, shape: tuple[int, ...], nbytes: int, *, pinned: bool = False
    ) -> Value:
        self.make_room(site, nbytes)
        self._made += 1
        value = Value(self._made, site, shape, nbytes, self._profile.tile_bytes)
        (self._pinned if pinned else self._evictable)[value.allocation] = (value, data)
        self._used_bytes += nbytes
        self._pinned_bytes += nbytes * pinned
        self.segments += ceil_div(nbytes, value.tile_bytes)
        return value

    def data(self, value: Value) -> Any:
        held = self._evictable.get(value.allocation) or self._pinned.get(value.allocation)
        if held is None:
            fate = "evicted" if value.allocation in self._evicted else "released"
            raise DeviceError(
                value.site,
                f"its result, allocation {value.allocation}, was {fate}",
                "read it sooner, or use a device with more memory",
            )
        return held[1]

    def release(self, value: Value) -> None:
        if self._pinned.pop(value.allocation, None):
            self._pinned_bytes -= value.nbytes
        elif not self._evictable.pop(value.allocation, None):
            return
        self._used_bytes -= value.nbytes
