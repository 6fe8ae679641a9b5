"""Timing single calls of jaxdet against equivalent calls of peers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import time_interleaved

CASE_COLUMNS = [Column("Case"), Column("jaxdet, ms"), Column("Speedup", RATIO), Column("First call, s")]


@dataclass(frozen=True)
class Case:
    """One row of a table with `CASE_COLUMNS`.

    Attributes:
        name: The first cell of the row.
        run_jaxdet: The call to time.
        peers: The equivalent call of each peer, by name. The speedup is against the fastest.
        check_outputs: Takes jaxdet's output and a peer's, and raises if they differ. None if they are not comparable.
        is_default: Whether the case is measured without `--all-cases`.
    """

    name: str
    run_jaxdet: Callable[[], object]
    peers: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    check_outputs: Callable[..., None] | None = None
    is_default: bool = True


def measure_cases(table: Table, cases: Iterable[Case], *, all_cases: bool = False, round_count: int = 3) -> None:
    """Adds a row to `table` for each default case, or for every case if `all_cases` is true."""
    for case in cases:
        if not (all_cases or case.is_default):
            continue
        timing, *peer_timings = time_interleaved(
            {"jaxdet": case.run_jaxdet, **case.peers}, round_count=round_count
        ).values()
        if case.check_outputs is not None:
            for peer_timing in peer_timings:
                try:
                    case.check_outputs(timing.output, peer_timing.output)
                except AssertionError as error:
                    error.add_note(f"in case {case.name!r}")
                    raise
        speedup = min((peer_timing.seconds / timing.seconds for peer_timing in peer_timings), default=None)
        first_seconds = round(timing.first_call.seconds, 2) or None  # empty if the call compiled nothing
        table.add_row(case.name, timing.seconds * 1e3, speedup, first_seconds)
