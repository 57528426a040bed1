"""The style sheets, the scripts and the icon."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from treevault_app.server.auth.roles import needs
from treevault_schemas.errors import NotFound

_FILES = {file.name: file for file in (Path(__file__).parent / "static").iterdir()}

router = APIRouter()


@router.get("/assets/{name}")
@needs("anyone")
def asset(name: str) -> FileResponse:
    if name not in _FILES:
        raise NotFound(f"there is no asset {name!r:.80}")
    return FileResponse(_FILES[name], headers={"Cache-Control": "max-age=300"})
