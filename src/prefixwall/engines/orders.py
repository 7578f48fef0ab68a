"""What an API process tells the engine cores: the rules in force and two derived keys."""

from dataclasses import dataclass, field

from prefixwall.identity.config import Config
from prefixwall.identity.keys import Role
from prefixwall.identity.live import Deployment


@dataclass(frozen=True)
class Orders:
    config: Config
    stamp_key: bytes = field(repr=False)
    block_key: bytes = field(repr=False)

    @classmethod
    def of(cls, deployment: Deployment) -> "Orders":
        config, secret = deployment.config, deployment.directory.secret
        folder = deployment.path.absolute().parent
        files = {key: getattr(config, key) for key in ("shadow_trace", "usage_log")}
        located = {key: folder / file for key, file in files.items() if file}
        return cls(
            config.model_copy(update=located),
            secret.derive("stamp key"),
            secret.derive("block key"),
        )

    def encode(self) -> list[str]:
        config = self.config.model_dump_json(exclude={role.table for role in Role})
        return [config, self.stamp_key.hex(), self.block_key.hex()]

    @classmethod
    def decode(cls, encoded: list[str]) -> "Orders":
        config, stamp_key, block_key = encoded
        return cls(
            Config.model_validate_json(config), bytes.fromhex(stamp_key), bytes.fromhex(block_key)
        )
