"""Giving a CLI the credentials for its model provider: an API key, or else the cloud's login."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cyberined.engines.base import Environment
from cyberined.engines.cli_engine import directory, keys_named
from cyberined.engines.keys import conventional_key_variable, key_variables, lookup_provider


@dataclass(frozen=True)
class Cloud:
    """Where a cloud's SDKs look for credentials."""

    variables: tuple[str, ...]
    directory: str
    """Below HOME."""
    path_variables: tuple[str, ...]
    """The variables that name further files or directories."""

    def grant(
        self, environment: Environment, configured: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """Expose the credential files, and return the credential variables.

        `configured` holds the variables that the user's own settings for the CLI set.
        """
        environments = (environment.env, environment.keys, configured or {})
        named = [env[name] for env in environments for name in self.path_variables if env.get(name)]
        paths = [
            directory(environment, self.directory),
            *(
                user_path(environment, name) for name in named if not name.startswith("{")
            ),  # or JSON
        ]
        environment.expose(*dict.fromkeys(paths))
        return keys_named(environment, [*self.variables, *self.path_variables])


AWS = Cloud(
    variables=(
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    ),
    directory=".aws",
    path_variables=(
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    ),
)
GOOGLE = Cloud(
    variables=("CLOUDSDK_AUTH_ACCESS_TOKEN",),
    directory=".config/gcloud",
    path_variables=("CLOUDSDK_CONFIG", "GOOGLE_APPLICATION_CREDENTIALS", "VERTEXAI_CREDENTIALS"),
)
AZURE = Cloud(
    variables=(
        "AZURE_CLIENT_SECRET",
        "AZURE_CLIENT_CERTIFICATE_PASSWORD",
        "AZURE_PASSWORD",
        "AZURE_CREDENTIAL",
        "AZURE_TOKEN_CREDENTIALS",
    ),
    directory=".azure",
    path_variables=(
        "AZURE_CONFIG_DIR",
        "AZURE_CLIENT_CERTIFICATE_PATH",
        "AZURE_FEDERATED_TOKEN_FILE",
    ),
)
CLOUD_OF_PROGRAM = {"aws": AWS, "gcloud": GOOGLE, "az": AZURE}

# By provider, as the CLIs name them.
_CLOUDS = {
    **dict.fromkeys(("amazon-bedrock", "bedrock", "mantle", "anthropicAws", "sagemaker"), AWS),
    **dict.fromkeys(("google-vertex", "vertex", "anthropicGoogleCloud"), GOOGLE),
    **dict.fromkeys(("azure", "foundry"), AZURE),
}


def cloud_of(provider: str) -> Cloud | None:
    return lookup_provider(_CLOUDS, provider)


def provider_credentials(
    environment: Environment, provider: str, configured: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Return the provider's API key. Without one, grant the login of the provider's cloud.

    The key wins in every CLI, and a cloud's login opens far more than its models.
    """
    variables = key_variables(provider) or (conventional_key_variable(provider),)
    keys, cloud = keys_named(environment, variables), cloud_of(provider)
    if keys or not cloud or any(map((configured or {}).get, variables)):
        return keys
    return cloud.grant(environment, configured)


def user_path(environment: Environment, name: str) -> Path:
    """Resolve a path from the user's settings as a program started in the checkout would."""
    if name.startswith("~/"):
        return directory(environment, name.removeprefix("~/"))
    return (environment.checkout or environment.cwd) / name
