"""Object stores and web servers through fsspec, with retries and with no secret in any message."""

import re
from typing import Any

from meshfeed.core.errors import DataError

CONCURRENT_REQUESTS = 64


def is_url(path: str) -> bool:
    return not path.startswith("/") and "://" in path


def public(url: str) -> str:
    """A URL without its user, password and query string, which may hold a signature."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url) if is_url(url) else url


def changed(url: str) -> DataError:
    return DataError(f"{public(url)} changed or was removed while it was being read.")


def store_for(url: str, options: Any) -> Any:
    raise NotImplementedError
