"""Swagger UI at /docs, from installed files and without the inline script that the CSP forbids."""

from importlib.resources import files
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, HTMLResponse

from treevault_app.server.auth.authorize import base_path
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.replies import JsonReply

router = APIRouter(include_in_schema=False)

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>treevault HTTP API</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="api"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
</html>
"""
_START = 'SwaggerUIBundle({url: "openapi.json", dom_id: "#api", validatorUrl: null});\n'


@router.get("/openapi.json")
@needs("read")
def document(request: Request) -> Response:
    return JsonReply({**request.app.openapi(), "servers": [{"url": base_path(request) or "/"}]})


@router.get("/docs")
@needs("read")
async def page() -> Response:
    return HTMLResponse(_PAGE)


@router.get("/docs/start.js")
@needs("read")
async def start() -> Response:
    return Response(_START, media_type="text/javascript")


@router.get("/docs/{name}")
@needs("read")
def asset(name: Literal["swagger-ui.css", "swagger-ui-bundle.js"]) -> Response:
    return FileResponse(str(files("fastapi_offline") / "static" / name))
