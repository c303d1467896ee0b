"""Token authentication for the app: roles, access tokens, and the cookie values derived from them."""

import hmac
import ipaddress
import os
import secrets
from typing import Literal

AccessRole = Literal["analyst", "reviewer", "guest"]

START_TOKEN_VARIABLE = "TRAJCAL_START_TOKEN"
_MIN_TOKEN_LENGTH = 16
_TOKEN_VARIABLES: dict[AccessRole, str] = {"reviewer": "TRAJCAL_REVIEW_TOKEN", "analyst": "TRAJCAL_TOKEN"}
_revoked_tickets: set[str] = set()  # all tickets expire with the server process


def is_loopback(address: str | None) -> bool:
    """Return whether an address is `localhost` or a loopback IP address.

    Args:
        address: Host name or IP address. None is not loopback.
    """
    try:
        return address == "localhost" or ipaddress.ip_address(address or "").is_loopback
    except ValueError:
        return False


def get_configured_tokens() -> dict[AccessRole, str]:
    """Return the tokens set in the environment, by role. Tokens shorter than 16 characters are ignored."""
    tokens = {role: os.environ.get(name, "") for role, name in _TOKEN_VARIABLES.items()}
    return {role: token for role, token in tokens.items() if len(token) >= _MIN_TOKEN_LENGTH}


def is_shared(address: str | None) -> bool:
    """Return whether the app serves other people: it listens beyond loopback, or has a configured token (proxy setup).

    Args:
        address: Address that the server listens on.
    """
    return not is_loopback(address) or any(os.environ.get(name) for name in _TOKEN_VARIABLES.values())


def get_start_token() -> str:
    """Return the token of an unshared app. It is generated once and passed to the server through the environment."""
    return os.environ.setdefault(START_TOKEN_VARIABLE, secrets.token_hex(24))


def has_start_token() -> bool:
    """Return whether the start token is already in the environment."""
    return START_TOKEN_VARIABLE in os.environ


def build_start_url(port: int) -> str:
    """Build the localhost URL that carries the start token.

    Args:
        port: Port that the server listens on.
    """
    return f"http://localhost:{port}/?token={get_start_token()}"


def _get_valid_tokens(address: str | None) -> dict[AccessRole, str]:
    return get_configured_tokens() if is_shared(address) else {"analyst": get_start_token()}


def create_ticket(token: str, secret: str, nonce: str | None = None) -> str:
    """Create the cookie value of one sign-in: a nonce, and the HMAC-SHA256 of it and the token.

    Args:
        token: Access token.
        secret: Signing key. The app uses the start token, so tickets expire when the server stops.
        nonce: Distinguishes the sign-in from all others. None generates one.
    """
    nonce = nonce or secrets.token_hex(16)
    return f"{nonce}.{hmac.digest(secret.encode(), f'{nonce}.{token}'.encode(errors='replace'), 'sha256').hex()}"


def revoke_ticket(ticket: str) -> None:
    """End a sign-in, in every tab that shares its ticket.

    Args:
        ticket: Output of `create_ticket`.
    """
    _revoked_tickets.add(ticket)


def find_role_by_ticket(ticket: str, address: str | None) -> AccessRole | None:
    """Return the role that a cookie value grants, or None if it is invalid or revoked.

    Args:
        ticket: Cookie value sent by the browser.
        address: Address that the server listens on.
    """
    if ticket in _revoked_tickets:
        return None
    nonce = ticket.partition(".")[0]
    tokens = _get_valid_tokens(address)
    return _match_secret(
        ticket, {role: create_ticket(token, get_start_token(), nonce) for role, token in tokens.items()}
    )


def find_role_by_token(token: str, address: str | None) -> AccessRole | None:
    """Return the least privileged role that a token grants, or None.

    Args:
        token: Token supplied by the visitor. Surrounding whitespace is ignored.
        address: Address that the server listens on.
    """
    return _match_secret(token.strip(), _get_valid_tokens(address))


def _match_secret(candidate: str, secrets_by_role: dict[AccessRole, str]) -> AccessRole | None:
    for role, secret in secrets_by_role.items():
        if hmac.compare_digest(candidate.encode(errors="replace"), secret.encode()):
            return role
    return None
