"""The variables and files that point SDKs and coding agents at an address, and keep them from any other."""

import json
import os
import sys
from pathlib import Path

# Unless these variables are set, agents' libraries send each rollout, or reports of it, to their makers.
_NO_AGENTS_SDK_TRACING = "OPENAI_AGENTS_DISABLE_TRACING"
_NO_UPLOADS = (_NO_AGENTS_SDK_TRACING, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DO_NOT_TRACK")
_CLAUDES_TOKENS = ("ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
_CLAUDES_MARGIN = 13_000
# A call may wait for a training step, or behind every other rollout's. `rollout_timeout` is the real limit.
_PATIENCE_MS = 3_600_000


def turn_off_agents_sdk_tracing() -> None:
    """OpenAI's Agents SDK would upload each rollout. A user who wants that sets the SDK's variable to 0."""
    if _NO_AGENTS_SDK_TRACING not in os.environ:
        os.environ[_NO_AGENTS_SDK_TRACING] = "1"
        # The SDK reads its variable only once, and may have done so already.
        if set_tracing_disabled := getattr(sys.modules.get("agents"), "set_tracing_disabled", None):
            set_tracing_disabled(True)


def agent_environment(base_url: str, api_key: str, model: str, context: int, folder: Path) -> dict[str, str]:
    """The variables for a child process. The agents keep their settings and history under `folder`."""
    return {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,
        "OPENAI_API_KEY": api_key,
        "OPENAI_MODEL": model,
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": api_key,
        "ANTHROPIC_MODEL": model,
        "ARBOR_API_KEY": api_key,
        **{name: os.getenv(name, "1") for name in _NO_UPLOADS},
        **_for_claude_code(context, folder / "claude"),
        **_for_codex(base_url, model, context, folder / "codex"),
    }


def _for_claude_code(context: int, folder: Path) -> dict[str, str]:
    folder.mkdir(exist_ok=True)
    # Only Anthropic can run a search. The policy would be asked for one, and would make the results up.
    (folder / "settings.json").write_text(json.dumps({"permissions": {"deny": ["WebSearch"]}}))
    # These would send the calls to another service, or the user's own token to the episode.
    elsewhere = [
        name for name in os.environ if name.startswith("CLAUDE_CODE_USE_") or name in _CLAUDES_TOKENS
    ]
    return dict.fromkeys(elsewhere, "") | {
        "CLAUDE_CONFIG_DIR": str(folder),
        # Claude Code compacts its history once it nears the context less a reply and a fixed margin. With its
        # own long prompt, that would be every turn in a small context, so the margin is cut to an eighth.
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context + max(0, _CLAUDES_MARGIN - context // 8)),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(min(context // 8, 32_000)),
        "API_TIMEOUT_MS": str(_PATIENCE_MS),
        # Each of these would change the start of the prompt between rollouts, or within one.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
        "ENABLE_TOOL_SEARCH": "false",
    }


def _for_codex(base_url: str, model: str, context: int, folder: Path) -> dict[str, str]:
    """Codex reads its address only from its config file, and would otherwise call OpenAI."""
    settings = {
        "model": model,
        "model_context_window": context,
        "model_provider": "arbor",
        "model_providers.arbor.name": "Arbor",
        "model_providers.arbor.base_url": base_url,
        "model_providers.arbor.env_key": "OPENAI_API_KEY",
        "model_providers.arbor.stream_idle_timeout_ms": _PATIENCE_MS,
        "web_search": "disabled",
        "analytics.enabled": False,
        "check_for_update_on_startup": False,
        "features.plugins": False,
        "features.view_image": False,
        # The prompt would list the bundled skills by their paths, which differ in each rollout.
        "skills.bundled.enabled": False,
    }
    folder.mkdir(exist_ok=True)
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    (folder / "config.toml").write_text("".join(lines))
    return {"CODEX_HOME": str(folder)}
