"""Links to a checkpoint's files. The SDK fetches them without its key, so each link holds a secret."""

import asyncio
import secrets
from pathlib import Path

import pyrage
from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from arbor.api.services import Server, Services
from arbor.errors import NotFound, Unauthenticated
from arbor.store.tinker_paths import TinkerPath

router = APIRouter()

LINK_SECONDS = 3600

# For the secret in each download link, the checkpoint and the user who asked for it.
Links = dict[str, tuple[TinkerPath, str | None]]


def check_recipient(recipient: str) -> str:
    try:
        pyrage.x25519.Recipient.from_str(recipient)
    except pyrage.RecipientError:
        raise ValueError("must be an age public key, which begins with age1") from None
    return recipient


def _files(address: TinkerPath, server: Services, user: str | None) -> tuple[dict[str, Path], list[str]]:
    """A checkpoint's files by their download names, and the recipients to encrypt them to."""
    recipients = server.catalog.checkpoint(address, user)[1].metadata.get("recipients", [])
    folder, suffix = (
        server.folders.checkpoint(address.run_id, address.name),
        ".age" if recipients else "",
    )
    return {file.name + suffix: file for file in sorted(folder.glob("*")) if file.is_file()}, recipients


def links_to(
    address: TinkerPath, request: Request, server: Services, user: str | None
) -> dict[str, tuple[str, Path]]:
    """Make a download link for each of a checkpoint's files. Returns each name's link and file."""
    files, _ = _files(address, server, user)
    links: Links = request.app.state.links
    links[secret := secrets.token_urlsafe(32)] = address, user
    asyncio.get_running_loop().call_later(LINK_SECONDS, links.pop, secret)
    return {name: (str(request.url_for("download", secret=secret, name=name)), files[name]) for name in files}


@router.get("/downloads/{secret}/{name}")
async def download(secret: str, name: str, request: Request, server: Server) -> Response:
    links: Links = request.app.state.links
    if secret not in links:
        raise Unauthenticated("this link has expired, or is from before a restart; ask for a new one")
    address, user = links[secret]
    files, recipients = _files(address, server, user)
    if name not in files:
        raise NotFound(f"{address} has no file {name!r}")
    if not recipients:
        return FileResponse(files[name], media_type="application/octet-stream")
    keys = [pyrage.x25519.Recipient.from_str(recipient) for recipient in recipients]
    encrypted = await asyncio.to_thread(lambda: pyrage.encrypt(files[name].read_bytes(), keys))
    return Response(encrypted, media_type="application/octet-stream")
