"""The settings that point Claude Code, Codex and an OpenAI client at the server."""

import json
import shlex

KEY_VARIABLE = "ZEN_TRAINER_API_KEY"


def client_settings(url: str, model: str, context: int, has_a_key: bool) -> str:
    """As shell commands. A key stays in its variable."""
    key = f'"${KEY_VARIABLE}"' if has_a_key else "none"
    claude = [
        f"ANTHROPIC_BASE_URL={shlex.quote(url)} ANTHROPIC_AUTH_TOKEN={key} ANTHROPIC_MODEL={shlex.quote(model)}",
        f"CLAUDE_CODE_MAX_CONTEXT_TOKENS={context} CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS=1 claude",
    ]
    keyed = f', env_key="{KEY_VARIABLE}"' if has_a_key else ""
    provider = f'model_providers.zen={{name="Zen", base_url={json.dumps(url + "/v1")}{keyed}}}'
    codex = [
        f"codex -m {shlex.quote(model)} -c model_provider=zen -c model_context_window={context}",
        f"-c {shlex.quote(provider)}",
    ]
    openai = [f"export OPENAI_BASE_URL={shlex.quote(url + '/v1')} OPENAI_API_KEY={key}"]
    sections = {"Claude Code": claude, "Codex": codex, "An OpenAI client": openai}
    return "\n".join(f"{name}:\n  " + " \\\n    ".join(lines) for name, lines in sections.items())
