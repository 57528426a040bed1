"""The web pages: server-rendered, with everything that they load inside this package."""

from fastapi import APIRouter

from treevault_app.web import assets, checkpoint, compare, leaf, run, runs, sign_in
from treevault_app.web.errors import error_page

__all__ = ["error_page", "router"]

router = APIRouter(include_in_schema=False)
for _pages in (assets, sign_in, runs, run, checkpoint, leaf, compare):
    router.include_router(_pages.router)
