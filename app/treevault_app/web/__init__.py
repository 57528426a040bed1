"""The web pages: server-rendered, with everything that they load inside this package."""

from fastapi import APIRouter

from treevault_app.web import (
    actions,
    admin,
    assets,
    checkpoint,
    compare,
    history,
    leaf,
    retention,
    run,
    runs,
    sign_in,
    takeaway,
    trash,
)
from treevault_app.web.errors import error_page

__all__ = ["error_page", "router"]

router = APIRouter(include_in_schema=False)
_READING = assets, runs, run, checkpoint, leaf, takeaway, compare, history
for _pages in (*_READING, sign_in, actions, retention, trash, admin):
    router.include_router(_pages.router)
