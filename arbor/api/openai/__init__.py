"""OpenAI's three ways to ask for text, and its list of models."""

from fastapi import APIRouter

from arbor.api.openai import chat, completions, models, responses

router = APIRouter()
for module in (chat, responses, completions, models):
    router.include_router(module.router)
