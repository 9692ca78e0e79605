"""What a secret looks like, by its name or by its shape, in a deployment or in a log."""

import re
from functools import lru_cache

SECRET_WORD = "(?:token|keys?|apikey|secrets?|password|passwd|pass|credentials?|auth|authorization)"
_NAME = re.compile(
    rf"(?:^|[_.-]){SECRET_WORD}$|secret|password|^--(api(.k\w*)?|hf.t\w*)$", re.IGNORECASE
)
# These are the tokens of well-known services, a bearer token, and the credentials in a URL.
SECRET_SHAPE = re.compile(
    r"\b(?:hf_(?:oauth_|jwt_)?[A-Za-z0-9]{16}|gh[pousr]_\w{12}|(?:AKIA|ASIA)[A-Z0-9]{12})\w*"
    r"|\b(?:sk-|nvapi-|xox[bp]-|eyJ)[\w.-]{12,}"
    r"|(?<=\b(?i:bearer) )[^\s\"']+"
    r"|(?<=://)[^/@\s]{1,999}(?=@)"
)


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Whether a flag, a variable or a key is named as one that holds a secret."""
    return bool(_NAME.search(name))
