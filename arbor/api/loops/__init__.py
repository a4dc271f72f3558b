"""The routes that Baseten's Loops training SDK calls. They drive the same kind of run as Tinker's routes."""

from fastapi import FastAPI

from arbor.api.loops import checkpoints, sampling, training


def serve_on(app: FastAPI) -> None:
    for module in (training, sampling, checkpoints):
        app.include_router(module.router, prefix="/v1/loops")
