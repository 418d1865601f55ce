"""Keep the passwords and tokens that a URL may carry out of all that is printed or stored."""

import re

_AFTER_SCHEME = re.compile(r"(?<=://)(?:(?!::\w+://)\S)+")  # Up to a space, or to the next URL of a chain.
# A user, and a password of several words.
_WITH_SPACES = re.compile(r"(?<=://)[^/\s:@]+:(?!:|\d+\b)[^/@\s]* [^/@\n]*@")
_HOST_AND_PORT = re.compile(r"(localhost|\[.*\]|[\w-]+(\.[\w-]+)+):\d+")
_QUERY = re.compile(r"\?(?=[\w%-]+=|[^/.]{6,}$)")  # Unlike a glob's ?, it comes before a key or a bare token.


def redact(text: str) -> str:
    """Text without the credentials of any URL in it."""
    return _AFTER_SCHEME.sub(_public_part, _WITH_SPACES.sub("", text))


def has_credentials(url: str) -> bool:
    return redact(url) != url


def without_query(path: str) -> str:
    """Only a web address keeps its query once a file system has parsed it."""
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def _public_part(match: re.Match[str]) -> str:
    rest, scheme = match[0], match.string[max(0, match.start() - 8) : match.start()]
    query = re.search(r"\?", rest) if scheme.endswith(("http://", "https://")) else _QUERY.search(rest)
    authority = re.split(r"[/?]", rest)[0]
    if ":" in authority.replace("::", "") and not _HOST_AND_PORT.fullmatch(authority):
        start = rest.rfind("@") + 1  # A password may hold any character, so it may run to the last @.
    else:
        start = authority.rfind("@") + 1
    return rest[start : query.start() if query else None] or "…"  # Nothing is left if both could reach the same text.
