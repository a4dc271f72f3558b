"""The routes that imitate OpenAI's APIs for uploading training files and running fine-tuning jobs on them."""

from fastapi import APIRouter

from arbor.api.fine_tuning import events, files, jobs

router = APIRouter()
for module in (files, jobs, events):
    router.include_router(module.router)
