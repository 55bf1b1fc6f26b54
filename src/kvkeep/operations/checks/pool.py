"""Whether the pool answers, and how its servers are set up."""

import contextlib
from collections.abc import Iterator

from kvkeep.errors import SettingsError
from kvkeep.operations.checks.finding import Finding
from kvkeep.settings import Settings
from kvkeep.tiers.remote.backend import RefusedError
from kvkeep.tiers.remote.opening import open_backend, patience_of


def check(settings: Settings) -> Iterator[Finding]:
    if (url := settings.pool) is None:
        yield Finding("pool", "ok", "No pool is set.")
        return
    try:
        with contextlib.closing(open_backend(url, patience_of(settings))) as backend:
            backend.check()
            advice = backend.advice()
    except (SettingsError, ModuleNotFoundError) as error:  # Their messages say what to do.
        yield Finding("pool", "problem", f"The client for {url} cannot start.", str(error))
    except RefusedError as error:
        fix = "Correct the pool URL, or the server's users and certificates."
        yield Finding("pool", "problem", f"{url} refuses these settings: {error}.", fix)
    except OSError as error:
        fix = "Start the server, and check the URL's host and port and that this host may reach them."
        yield Finding("pool", "problem", f"{url} is failing: {error}.", fix)
    else:
        yield Finding("pool", "ok", f"{url} answers.")
        for text in advice:
            detail, _, fix = text.rpartition(". ")
            yield Finding("pool", "warning", f"{detail}.", fix)
