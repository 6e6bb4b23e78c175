"""Uploads an export to the Hugging Face hub."""

from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..cloud.hub_client import HubClient
from ..errors import UserError


def check_repository(client: HubClient, name: str, public: bool) -> str:
    """Its full name. Checked before any work, since a private model must never land in a public repository."""
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise UserError(f"--push takes OWNER/NAME or NAME, not {name!r}.") from error
    user, api = client.user, client.api
    name = name if "/" in name else f"{user}/{name}"
    found = client.call(f"describe {name}", lambda: api.model_info(name) if api.repo_exists(name) else None)
    if found and bool(found.private) == public:
        remedy = "is private, and --public does not change that. Leave it out" if public else "is public. Add --public"
        raise UserError(f"{name} {remedy}, or name another repository.")
    return name


def push(client: HubClient, name: str, public: bool, folder: Path, files: list[str]) -> str:
    """In one commit, and only the files that the export wrote."""
    url = client.call(f"create {name}", partial(client.api.create_repo, name, private=not public, exist_ok=True))

    def commit() -> None:
        additions = [CommitOperationAdd(file, folder / file) for file in files]
        client.api.create_commit(name, additions, commit_message="Upload an export of Zen Trainer")

    client.call(f"take the files of {folder}", commit)
    return f"{url} ({'public' if public else 'private'})"
