"""The goose CLI. Written from its documentation, and never run."""

from cyberined.engines.acp import AcpCli, AcpLaunch
from cyberined.engines.base import EngineRequest, Environment, home_path
from cyberined.engines.cli_engine import at_any_depth
from cyberined.engines.providers import provider_credentials
from cyberined.engines.settings_files import read_settings


class Goose(AcpCli):
    program = "goose"
    acp_arguments = ("acp",)
    state = (".config/goose", ".local/share/goose", ".local/state/goose")
    state_variables = tuple((f"XDG_{kind}_HOME", "goose") for kind in ("CONFIG", "DATA", "STATE"))
    logins = ("secrets.yaml",)
    history = ("sessions", "logs")
    user_files = ("config.yaml", "custom_providers/*.json")
    project_files = at_any_depth("AGENTS.md", ".goosehints", ".gooseignore", ".goose/", ".agents/")
    login_hint = "run `goose configure`"
    probes_login = False

    @property
    def arguments(self) -> list[str]:
        return [*self.acp_arguments, *self.args]

    def variables(self, environment: Environment) -> dict[str, str]:
        """Return the model, and the key of the provider that the user has chosen."""
        config = home_path(environment, ".config", moved_by="XDG_CONFIG_HOME") / "goose/config.yaml"
        chosen = {**read_settings(config), **environment.env}
        provider = chosen.get("GOOSE_PROVIDER") or chosen.get("active_provider")
        keys = provider_credentials(environment, str(provider)) if provider else {}
        return keys | ({"GOOSE_MODEL": self.model} if self.model else {})

    async def launch(self, request: EngineRequest, environment: Environment) -> AcpLaunch:
        mode = {"GOOSE_MODE": "approve"} if request.read_only else {}
        return AcpLaunch(self.arguments, self.variables(environment) | mode)
