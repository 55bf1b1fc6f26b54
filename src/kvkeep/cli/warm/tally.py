"""What a run of `kvkeep warm` has done."""

from dataclasses import dataclass

from kvkeep.cli.console import complain


@dataclass
class Tally:
    """Counts over all prompts."""

    warmed: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    """Those that did not have to be computed. None if a server does not say."""
    evicted_chunks: int = 0
    """From the disk tier, to make room."""

    @property
    def done(self) -> int:
        return self.warmed + self.failed

    def add(self, prompt_tokens: int, cached_tokens: int | None) -> None:
        self.warmed += 1
        self.prompt_tokens += prompt_tokens
        if cached_tokens is not None:
            self.cached_tokens = (self.cached_tokens or 0) + cached_tokens

    def fail(self, place: str, cause: str) -> None:
        self.failed += 1
        complain(f"{place}: {cause}")

    def summary(self, seconds: float) -> str:
        cached = "" if self.cached_tokens is None else f", of which {self.cached_tokens:,} were reused"
        tokens = f"{self.prompt_tokens:,} tokens{cached}"
        return f"Warmed {self.warmed:,} of {self.done:,} prompts in {seconds:.1f} s: {tokens}."
