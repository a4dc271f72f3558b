"""OpenAI's files and fine-tuning jobs."""

from fastapi import APIRouter

from arbor.api.fine_tuning import events, files, jobs

router = APIRouter()
for module in (files, jobs, events):
    router.include_router(module.router)
