"""What SGLang imports as `kvkeep.KVKeepLinker`."""

from kvkeep.integrations.sglang.contract import load_linker

KVKeepLinker = load_linker()
