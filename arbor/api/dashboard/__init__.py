"""The dashboard: plain files, which read the same routes as any client."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from arbor.errors import NotFound

router = APIRouter(include_in_schema=False)

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {file.name: file for file in Path(__file__).parent.iterdir() if file.suffix in _TYPES}
# Were a model's text ever taken for markup, it could still run nothing and reach nobody.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "Cache-Control": "no-cache",
}


@router.get("/")
async def page() -> FileResponse:
    return await part("index.html")


@router.get("/dashboard/{name}")
async def part(name: str) -> FileResponse:
    if not (file := _FILES.get(name)):
        raise NotFound(f"the dashboard has no file {name!r}")
    return FileResponse(file, headers=_HEADERS, media_type=_TYPES[file.suffix])
