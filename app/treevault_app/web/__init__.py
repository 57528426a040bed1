"""The web pages: server-rendered, with everything that they load inside this package."""

from fastapi import APIRouter

from treevault_app.web import assets, checkpoint, compare, runs

router = APIRouter(include_in_schema=False)
for _pages in (assets, runs, checkpoint, compare):
    router.include_router(_pages.router)
