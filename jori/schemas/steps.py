"""Settings of the steps that recipes share."""

from pydantic import Field

from jori.schemas.base import Settings


class ImageSettings(Settings):
    root: str | None = Field(
        None, description="Folder that image paths resolve under and may not leave; null is the source's folder."
    )
    download: bool = Field(False, description="Fetch images given as http or https URLs.")
    download_timeout: float = Field(20, gt=0, le=600, description="Seconds that one download may take.")
    download_max_mb: float = Field(20, gt=0, le=64, description="Largest download.")
    allow_private_hosts: bool = Field(False, description="Also download from private and loopback addresses.")


class DedupSettings(Settings):
    """Near-duplicate removal by MinHash, across all shards."""

    threshold: float | None = Field(
        0.8, ge=0.5, le=1, description="A row goes if it is at least this similar to a row that stays."
    )


class PiiTokens(Settings):
    """What stands in for each type of personal data."""

    resident: str = Field("[RESIDENT_NUMBER]", description="Resident registration numbers.")
    foreigner: str = Field("[FOREIGNER_NUMBER]", description="Foreigner registration numbers.")
    phone: str = Field("[PHONE]", description="Phone and fax numbers.")
    email: str = Field("[EMAIL]", description="E-mail addresses.")
    card: str = Field("[CARD]", description="Payment card numbers.")
    account: str = Field("[ACCOUNT]", description="Bank account numbers.")
    passport: str = Field("[PASSPORT]", description="Passport numbers.")
    licence: str = Field("[LICENCE]", description="Driving licence numbers.")
    ip: str = Field("[IP]", description="Public IP addresses.")
    address: str = Field("[ADDRESS]", description="Street addresses.")


class PiiSettings(Settings):
    """Masking of personal data, in everything that a run writes."""

    tokens: PiiTokens = PiiTokens()
