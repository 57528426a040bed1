"""The web pages. The server renders all markup, and the pages load nothing from elsewhere.

`pages/` has the routes, `drawing/` the figures behind charts and tables, and `templates/` and
`static/` the markup and scripts. The other files serve every page; start with `render.py`.
"""

from fastapi import APIRouter

from treevault_app.web import assets
from treevault_app.web.error_pages import error_page
from treevault_app.web.pages import (
    actions,
    admin,
    checkpoint,
    compare,
    history,
    leaf,
    model_files,
    retention,
    run,
    runs,
    sign_in,
    trash,
)

__all__ = ["error_page", "router"]

router = APIRouter(include_in_schema=False)
_READING = assets, runs, run, checkpoint, leaf, model_files, compare, history
for _pages in (*_READING, sign_in, actions, retention, trash, admin):
    router.include_router(_pages.router)
