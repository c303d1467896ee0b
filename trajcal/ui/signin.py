"""Page authentication by a token in the URL, a session cookie, or a token typed into a form."""

import json
import time

import streamlit as st

from trajcal.base.errors import InputError
from trajcal.release import authentication

_INVALID_TOKEN_DELAY_S = 1
_TOKEN_HELP_TEXT = "Open the link that the app printed in its terminal, or paste the token from it here."


def resolve_session_role() -> None:
    """Assign the session's role. Without a token, a shared server stops the page and a local one admits a guest."""
    address = st.get_option("server.address")
    if not authentication.is_shared(address):
        _print_start_link()
    if "role" not in st.session_state:
        ticket = _get_cookie_ticket()
        role = authentication.find_role_by_ticket(ticket, address)
        st.session_state.update({"role": role, "ticket": ticket} if role else {"role": "guest"})
    elif "ticket" in st.session_state and not authentication.find_role_by_ticket(st.session_state["ticket"], address):
        _sign_out()  # Another tab of this browser signed out.
    if token := st.query_params.pop("token", None):
        _try_token(token)
    if "ticket" in st.session_state:
        _set_cookie(st.session_state["ticket"])
    if is_guest() and authentication.is_shared(address):
        require_token()


def render_account_controls() -> None:
    """Render the sidebar's sign-in popover for a guest, or the sign-out button for any other role."""
    if is_guest():
        with st.popover("Your own studies", icon=":material/lock:"):
            st.write(_TOKEN_HELP_TEXT)
            _render_token_form()
    else:
        st.button("Sign out", icon=":material/logout:", type="tertiary", on_click=_sign_out)


def _sign_out() -> None:
    for ticket in (st.session_state.get("ticket", ""), _get_cookie_ticket()):
        authentication.revoke_ticket(ticket)
    st.session_state.clear()
    st.session_state["role"] = "guest"


def is_guest() -> bool:
    """Return whether the session is unauthenticated."""
    return st.session_state.get("role", "guest") == "guest"


def is_reviewer() -> bool:
    """Return whether the session signed in with the reviewer token."""
    return st.session_state["role"] == "reviewer"


def require_analyst() -> None:
    """Raise `InputError` for a guest, who may view the synthetic sample but neither import nor access other data."""
    if is_guest():
        raise InputError("To work with your own data, open the link with a token that the app printed in its terminal.")


def require_token() -> None:
    """Render the sign-in form and stop the page."""
    is_shared = authentication.is_shared(st.get_option("server.address"))
    st.title("trajcal", anchor=False)
    if is_shared and not authentication.get_configured_tokens():
        st.error("This server needs sign-in. Restart it with TRAJCAL_TOKEN set to a secret of 16 characters or more.")
        st.stop()
    if not is_shared:
        st.write(_TOKEN_HELP_TEXT)
    _render_token_form()
    st.stop()


def _render_token_form() -> None:
    with st.form("sign-in", clear_on_submit=True, width=420):
        token = st.text_input("Access token", type="password")
        if st.form_submit_button("Sign in", type="primary") and _try_token(token):
            st.rerun()


def _try_token(token: str) -> bool:
    address = st.get_option("server.address")
    role = authentication.find_role_by_token(token, address)
    if role is None:
        time.sleep(_INVALID_TOKEN_DELAY_S)
        st.error("The access token is not valid for this server.")
        return False
    ticket = _get_cookie_ticket()  # Tabs share a ticket, so that one sign-out ends them all.
    if authentication.find_role_by_ticket(ticket, address) != role:
        ticket = authentication.create_ticket(token.strip(), authentication.get_start_token())
    st.session_state.update({"role": role, "ticket": ticket})
    return True


def _get_cookie_name() -> str:
    return f"trajcal-{st.get_option('server.port')}"


def _get_cookie_ticket() -> str:
    return str(st.context.cookies.get(_get_cookie_name(), ""))


def _set_cookie(ticket: str) -> None:
    """Set the cookie that keeps reloads and new tabs signed in. A tab sets it once, so it cannot undo a sign-out."""
    cookie = json.dumps(f"{_get_cookie_name()}={ticket}; path=/; SameSite=Strict")
    nonce = json.dumps(ticket.partition(".")[0])
    secure = 'location.protocol == "https:" ? "; Secure" : ""'  # Behind a TLS proxy, never send it unencrypted.
    script = (
        f"if (window.trajcalSignIn != {nonce}) document.cookie = {cookie} + ({secure}); window.trajcalSignIn = {nonce}"
    )
    st.html(f"<script>{script}</script>", unsafe_allow_javascript=True)


@st.cache_resource(show_spinner=False)
def _print_start_link() -> None:
    """Print the sign-in link on the first visit under `streamlit run`. `trajcal app` prints it at start-up instead."""
    if not authentication.has_start_token():
        print(
            f"To open your own studies, use {authentication.build_start_url(st.get_option('server.port'))}", flush=True
        )
