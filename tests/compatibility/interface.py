"""The public interface, one fact a line. `python -m tests.compatibility.interface` pins it as it is now."""

import dataclasses
import functools
import inspect
from pathlib import Path

import typer

import kvkeep
from kvkeep import operations, planner
from kvkeep.cli.app import app
from kvkeep.engine.engine import Completion, EngineStats
from kvkeep.integrations.transformers.attachment import Attachment
from kvkeep.integrations.transformers.reports import AttachmentStats, Report
from kvkeep.operations.diagnosis import Finding
from kvkeep.operations.maintenance import Cleared, Damage, Kept, Status, Verification
from kvkeep.paged.scheduler import Request, Work
from kvkeep.paged.sequence import Sequence
from kvkeep.settings import Settings
from kvkeep.store.metrics.stats import Latency, Stats
from kvkeep.store.tickets import Load, Save

PINNED = Path(__file__).with_name("interface.txt")
RESULTS = (
    *(Attachment, Report, Completion, Stats, AttachmentStats, EngineStats, Latency),
    *(Sequence, Request, Work, Load, Save),
    *(Status, Kept, Verification, Damage, Cleared, Finding),
)
"""Users get these and do not build them."""

INTERNAL = {
    "AttachmentStats": {"add_tier"},
    "EngineStats": {"add_tier"},
    "Group": {"cell_pages"},
    "Hints": {"stores"},
    "JaxDevice": {"page_count", "to_device", "to_host"},
    "JaxPages": {"owners", "slab_bytes"},
    "Keys": {"add_media", "marks", "pages", "stamp"},
    "Latency": {"counts", "observe", "sums"},
    "Layout": {"chunk_tokens", "identity", "key_tokens"},
    "Lease": {"release"},
    "Load": {"arrived", "id", "prefetched", "present", "ram_share", "seconds", "stages", "started"},
    "PagedCache": {"allocator", "as_prompt", "open_prompt"},
    "Request": {"events", "max_step", "prompt", "sequence", "stores", "work"},
    "Sequence": {"is_writable"},
    "Save": {"ended", "id", "seconds", "size", "sources", "started", "visible"},
    "Settings": {"roots"},
    "Span": {"within"},
    "Stats": {"add_tier"},
    "Store": {"drop_save", "pass_over", "wait_for_pinning", "witness"},
    "TorchDevice": {"batch_bytes", "overlaps", "page_count", "to_device", "to_host", "to_segments", "using"},
    "Trace": {"kv_size", "position", "replayed_tokens"},
    "Window": {"lookback"},
}
"""kvkeep's own packages call these on each other. No page of the docs names them, and they may change."""

_PROTOCOLS = ("__enter__", "__len__", "__iter__")


def facts():
    for module in (kvkeep, operations, planner):
        for name in module.__all__:
            thing, label = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing) and issubclass(thing, Exception):
                yield f"{label} is a {thing.__base__.__name__}"
            else:
                yield from _call(label, thing)
                yield from _members(label, thing) if inspect.isclass(thing) else ()
    for result in RESULTS:
        yield from _members(result.__name__, result)
    yield from (f"setting {name}={field.default!r}" for name, field in Settings.model_fields.items())
    for name, command in typer.main.get_command(app).commands.items():
        yield f"kvkeep {name} needs {[parameter.name for parameter in command.params if parameter.required]}"
        for parameter in command.params:
            yield from (f"kvkeep {name} {flag}" for flag in parameter.opts if flag.startswith("-"))


def _members(label, kind):
    def is_public(name):
        return name not in INTERNAL.get(kind.__name__, ()) and (not name.startswith("_") or name in _PROTOCOLS)

    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else ()
    yield from (f"{label}.{name}" for name in getattr(kind, "_fields", fields) if is_public(name))
    for name, member in inspect.getmembers(kind):
        if not is_public(name) or member is getattr(tuple, name, None):
            continue
        if isinstance(member, property | functools.cached_property):
            yield f"{label}.{name}"
        elif inspect.isroutine(member):
            yield from _call(f"{label}.{name}", member)


def _call(label, function):
    """One line names all that a call needs, so a new parameter passes only if it has a default and moves no other."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    needs = []
    for position, each in enumerate(parameters):
        name = f"{each.name}=" if each.kind == each.KEYWORD_ONLY else f"{position}:{each.name}"
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            yield f"{label} takes {'*' if each.kind == each.VAR_POSITIONAL else '**'}"
        elif each.default is each.empty:
            needs.append(name)
        else:
            yield f"{label} takes {name.rstrip('=')}={each.default!r}"
    yield f"{label}({', '.join(needs)})"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{fact}\n" for fact in sorted(set(facts()))))
