"""AWS credentials, from the sources that AWS's own tools use.

obstore alone would read no profile, and would ask the metadata service even with `AWS_EC2_METADATA_DISABLED`. So
botocore finds them, and obstore only ever gets the keys.
"""

from dataclasses import dataclass

from botocore.exceptions import ClientError, ConfigParseError, PartialCredentialsError, ProfileNotFound
from botocore.session import Session

from kvkeep.tiers.remote.backend import RefusedError


@dataclass(frozen=True, repr=False)
class Account:
    """What signs a request."""

    key_id: str
    secret: str
    token: str | None
    region: str | None


class Credentials:
    """Temporary credentials renew themselves before they expire. Files are read once for each instance."""

    def __init__(self) -> None:
        self._session = Session()

    def current(self) -> Account:
        """This may wait for a server. Its errors quote no file, program or reply, since those hold secrets."""
        try:
            found = self._session.get_credentials()
            keys, region = found and found.get_frozen_credentials(), self._session.get_config_variable("region")
        except (ProfileNotFound, PartialCredentialsError, ConfigParseError) as error:
            raise RefusedError(f"the AWS credentials cannot be used ({error})") from None
        except Exception as error:
            cause = error.response["Error"].get("Code") if isinstance(error, ClientError) else type(error).__name__
            raise OSError(f"the AWS credentials cannot be fetched ({cause!s:.64})") from None
        if not keys:
            raise RefusedError(
                "there are no AWS credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            )
        texts = [text.strip() for text in (keys.access_key, keys.secret_key, keys.token or "")]
        if not all(text.isascii() and text.isprintable() for text in texts):  # obstore would panic.
            raise RefusedError("the AWS credentials have a character that no key has")
        return Account(texts[0], texts[1], texts[2] or None, region)
