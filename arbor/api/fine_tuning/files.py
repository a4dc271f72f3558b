"""/v1/files: uploading, listing, downloading and deleting training files."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response, UploadFile

from arbor.api.fine_tuning.lines import read_lines
from arbor.api.fine_tuning.pages import Json, Limit, page
from arbor.api.services import Server, User
from arbor.config.section import Section
from arbor.store.files import File

router = APIRouter(prefix="/files")

_PURPOSE = "fine-tune"


class Upload(Section):
    file: UploadFile
    purpose: Literal["fine-tune"] = "fine-tune"


@router.post("")
async def upload(
    form: Annotated[Upload, Form(media_type="multipart/form-data")], server: Server, user: User
) -> Json:
    name = (form.file.filename or "upload")[-255:]
    content = await form.file.read()
    await asyncio.to_thread(_check_lines, name, content)
    return _described(await server.files.add(name, content, user))


@router.get("")
async def list_files(
    server: Server,
    user: User,
    after: str | None = None,
    limit: Limit = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str = _PURPOSE,
) -> Json:
    files = server.files.of(user) if purpose == _PURPOSE else []
    # Ids are compared with `after` and not looked up, since a client may have deleted the file that it names.
    if order == "asc":
        return page((_described(file) for file in files if not after or file.id > after), None, limit)
    return page((_described(file) for file in reversed(files) if not after or file.id < after), None, limit)


@router.get("/{file_id}")
async def get_file(file_id: str, server: Server, user: User) -> Json:
    return _described(server.files.find(file_id, user))


@router.get("/{file_id}/content")
async def get_content(file_id: str, server: Server, user: User) -> Response:
    files = server.files
    return Response(await files.read(files.find(file_id, user)), media_type="application/octet-stream")


@router.delete("/{file_id}")
async def delete_file(file_id: str, server: Server, user: User) -> Json:
    await server.files.delete(server.files.find(file_id, user))
    return {"id": file_id, "object": "file", "deleted": True}


def _check_lines(name: str, content: bytes) -> None:
    """Read every line, so that a bad line is refused at the upload and not when a job starts."""
    for _ in read_lines(name, content):
        pass


def _described(file: File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": int(file.created_at),
        "filename": file.name,
        "purpose": _PURPOSE,
        "status": "processed",
    }
