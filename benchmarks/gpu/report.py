"""The results of a run as Markdown tables."""

from typing import Any

from benchmarks._harness import table

Rows = dict[str, dict[str, Any]]

_RACE_COLUMNS = {
    "ms": "{:.4g}",
    "vs eager": "{:.2f}×",
    "vs compiled": "{:.2f}×",
    "vs svdvals": "{:.2f}×",
    "vs exact": "{:.2f}×",
    "share of the step": "{:.1%}",
    "ms as a graph": "{:.4g}",
    "extra GiB": "{:.2f}",
    "of matrix rate": "{:.0%}",
    "of memory rate": "{:.0%}",
}


def fault(row: dict[str, Any]) -> str:
    """Say what went wrong in a case, or nothing if all was well."""
    if "error" in row:
        return row["error"]
    if row.get("right", True):
        return ""
    if "value error" in row:
        return f"value off by {row['value error']:.1e}, gradient by {row['gradient error']:.1e}"
    return "; ".join(row.get("failures", {}).values()) or "our value is not the formula's"


def _races(rows: Rows) -> list[dict[str, str]]:
    return [
        {
            "Race": "" if index else name,
            "Contestant": contestant,
            **{k: form.format(found[k]) if k in found else "" for k, form in _RACE_COLUMNS.items()},
        }
        for name, row in rows.items()
        for index, (contestant, found) in enumerate(row.get("contestants", {}).items())
    ]


def render(rows: Rows) -> str:
    """Return the hardware, the races, the tuning and every fault."""
    hardware = [
        f"{name}: {value:.4g}" if isinstance(value, float) else f"{name}: {value}"
        for name, value in rows.get("hardware", {}).items()
        if name not in ("seconds", "traceback")
    ]
    tuned = [
        {"Setting": name, "Best": row["best"], "Speed-up": f"{row['speed-up']:.2f}×"}
        for name, row in rows.items()
        if "best" in row
    ]
    absent = [
        {"Case": name, "Did not run": who, "Reason": reason.splitlines()[0]}
        for name, row in rows.items()
        for who, reason in row.get("failures", {}).items()
    ]
    faults = [{"Case": name, "Fault": fault(row)} for name, row in rows.items() if fault(row)]
    tables = [table(part) for part in (_races(rows), tuned, absent, faults) if part]
    summary = f"{len(rows) - len(faults)} of {len(rows)} cases passed."
    return "\n\n".join(["; ".join(hardware), *tables, summary])
