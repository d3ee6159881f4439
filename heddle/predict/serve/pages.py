"""The OpenAPI page, with Swagger UI's files from the package fastapi-offline.

They are read once, in place of mounting their folder, so that no URL is ever looked up on disk.
"""

from importlib.resources import files

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html

ASSETS = {
    "swagger-ui-bundle.js": "text/javascript",
    "swagger-ui.css": "text/css",
    "favicon.png": "image/png",
}
PATHS = ("/docs", "/openapi.json", *(f"/{name}" for name in ASSETS))


def add_pages(app: FastAPI) -> None:
    def add(path: str, content: bytes | memoryview, kind: str) -> None:
        async def page() -> Response:
            return Response(content, media_type=kind)

        app.get(path, include_in_schema=False)(page)

    for name, kind in ASSETS.items():
        add(f"/{name}", (files("fastapi_offline") / "static" / name).read_bytes(), kind)
    script, style, icon = ASSETS
    html = get_swagger_ui_html(
        openapi_url="openapi.json",
        title=app.title,
        swagger_js_url=script,
        swagger_css_url=style,
        swagger_favicon_url=icon,
    )
    add("/docs", html.body, "text/html")
