"""Serves the dashboard: static files whose scripts call the same routes as any other client."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from arbor.errors import NotFound

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parent
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}
# Requests are looked up in this table, so no path in a URL can lead out of the folder.
_FILES = {file.relative_to(_FOLDER).as_posix(): file for file in _FOLDER.rglob("*") if file.suffix in _TYPES}
_POLICY = [
    # If a model's output were ever read as markup, it could neither run a script nor contact another host.
    "default-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    # A page that framed the dashboard could trick a user into clicking "Cancel run" or "Delete run".
    "frame-ancestors 'none'",
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # After an upgrade, a browser must not mix cached modules with new ones.
    "Cache-Control": "no-cache",
}


@router.get("/")
async def page() -> FileResponse:
    return await static_file("index.html")


@router.get("/dashboard/{name:path}")
async def static_file(name: str) -> FileResponse:
    if not (file := _FILES.get(name)):
        raise NotFound(f"the dashboard has no file {name!r}")
    return FileResponse(file, headers=_HEADERS, media_type=_TYPES[file.suffix])
