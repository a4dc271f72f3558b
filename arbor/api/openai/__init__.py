"""The routes that imitate OpenAI's Chat Completions, Completions, Responses and model list."""

from fastapi import APIRouter

from arbor.api.openai import chat, completions, models, responses

router = APIRouter()
for module in (chat, responses, completions, models):
    router.include_router(module.router)
