"""A list of requests, held in columns so that millions of them stay small.

traffic = TrafficBuilder()
traffic.add(arrival_s=0.25, input_tokens=900, output_tokens=60, block_ids=(7, 8))
traffic.build("monday.jsonl", block_tokens=512)
"""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from msgspec import Struct
from msgspec.structs import replace

# A day at 230 requests a second. Simulating this many takes about 2 GB.
MAX_REQUESTS = 20_000_000


class Traffic(Struct, frozen=True):
    """Requests in the order of their arrival. Every column has one value for each request."""

    input_tokens: Sequence[int]
    output_tokens: Sequence[int]
    arrivals_s: Sequence[float] = ()  # These start at 0, or are empty where only lengths are known.
    # Two prompts share a prefix for as long as their block ids agree from the start.
    block_tokens: int = 0  # Each id stands for this many tokens; a prompt's last may be partial.
    block_ids: Sequence[int] = ()  # The ids of all requests follow one another here.
    block_offsets: Sequence[int] = ()  # Request i has the ids from offset i to offset i + 1.
    name: str = ""  # This is the file that the requests came from.

    def __len__(self) -> int:
        return len(self.input_tokens)

    @property
    def requests_per_s(self) -> float | None:
        """The mean rate, which requests that arrive all at once do not have."""
        span_s = self.arrivals_s[-1] if self.arrivals_s else 0
        return (len(self) - 1) / span_s if span_s else None

    def blocks_of(self, request: int) -> Sequence[int]:
        if not self.block_ids:
            return ()
        return self.block_ids[self.block_offsets[request] : self.block_offsets[request + 1]]

    def first(self, requests: int) -> "Traffic":
        return replace(
            self,
            input_tokens=self.input_tokens[:requests],
            output_tokens=self.output_tokens[:requests],
            arrivals_s=self.arrivals_s[:requests],
        )


class TrafficBuilder:
    """Collects requests in any order. The caller checks each value, as it knows the row."""

    def __init__(self) -> None:
        self._arrivals_s, self._inputs, self._outputs = array("d"), array("i"), array("i")
        self._ids, self._offsets = array("q"), array("q", [0])

    def __len__(self) -> int:
        return len(self._inputs)

    def add(
        self,
        arrival_s: float | None,
        input_tokens: int,
        output_tokens: int,
        block_ids: Iterable[int] = (),
    ) -> None:
        """Give an arrival for every request or for none. Ids are signed 64-bit integers."""
        if arrival_s is not None:
            self._arrivals_s.append(arrival_s)
        self._inputs.append(input_tokens)
        self._outputs.append(output_tokens)
        self._ids.extend(block_ids)
        self._offsets.append(len(self._ids))

    def build(self, name: str = "", block_tokens: int = 0) -> Traffic:
        """The requests sorted by arrival, with ties in the order given, and the first at 0."""
        times, inputs, outputs = self._arrivals_s, self._inputs, self._outputs
        ids, offsets = self._ids, self._offsets
        if any(later < earlier for earlier, later in pairwise(times)):
            order = sorted(range(len(times)), key=times.__getitem__)
            inputs = array("i", map(inputs.__getitem__, order))
            outputs = array("i", map(outputs.__getitem__, order))
            times, ids = array("d", map(times.__getitem__, order)), array("q")
            for row in order:
                ids.extend(self._ids[offsets[row] : offsets[row + 1]])
            counts = (offsets[row + 1] - offsets[row] for row in order)
            offsets = array("q", accumulate(counts, initial=0))
        arrivals_s = array("d", (time - times[0] for time in times))
        return Traffic(inputs, outputs, arrivals_s, block_tokens, ids, offsets if ids else (), name)
