"""Turn the `key_file` setting into a cipher. Without a key, `cryptography` is never imported."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kvkeep.errors import explaining_extras
from kvkeep.settings import Settings
from kvkeep.tiers.sealed.key import load_secret

if TYPE_CHECKING:
    from kvkeep.tiers.base import Tier
    from kvkeep.tiers.sealed.cipher import Cipher


def open_cipher(settings: Settings) -> "Cipher | None":
    if (secret := load_secret(settings)) is None:
        return None
    with explaining_extras():
        from kvkeep.tiers.sealed.cipher import Cipher

    return Cipher(secret)


def sealer(settings: Settings) -> "Callable[[Tier], Tier]":
    """What seals a tier under the settings' key. With no key, it returns the tier as it is."""
    if (cipher := open_cipher(settings)) is None:
        return lambda tier: tier
    from kvkeep.tiers.sealed.tier import SealedTier

    return lambda tier: SealedTier(tier, cipher)
