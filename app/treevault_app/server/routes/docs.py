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
_START = r"""
// Swagger UI parses a JSON reply to indent it, which rounds 64-bit integers and turns 1.0 into 1.
// This indents the text instead, and leaves every number as the server wrote it.
function indented(json) {
  let depth = 0;
  const line = (change) => "\n" + "  ".repeat((depth += change));
  return json.replace(/"(?:[^"\\]|\\.)*"|\[\]|\{\}|[[\]{},:]/g, (token) => {
    if (token.length > 1) return token;
    if ("]}".includes(token)) return line(-1) + token;
    return token + (token === ":" ? " " : line(token === "," ? 0 : 1));
  });
}

const responseBody = (Original, { React, getComponent }) => (props) => {
  const isShown = typeof props.content === "string" && !props.headers?.["content-disposition"];
  if (!isShown || !/json/.test(props.contentType)) return React.createElement(Original, props);
  const options = { language: "json", downloadable: true, fileName: "reply.json", canCopy: true };
  return React.createElement(getComponent("HighlightCode", true), options, indented(props.content));
};

const plugins = [{ wrapComponents: { responseBody } }];
SwaggerUIBundle({ url: "openapi.json", dom_id: "#api", validatorUrl: null, plugins });
"""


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
