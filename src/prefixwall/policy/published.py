"""Prompts that the operator has made public. They outlive windows."""

from prefixwall.policy.model import PUBLIC, ContentKeys, Grant, Placement
from prefixwall.policy.runs import Runs, Trail, length

MAX_PUBLISHED_BLOCKS = 2**18


class Published:
    def __init__(self) -> None:
        self._prompts: dict[bytes, Trail] = {}
        self._runs: Runs[None] = Runs()
        self.blocks = 0

    def __len__(self) -> int:
        return len(self._prompts)

    def add(self, keys: ContentKeys) -> bool:
        if not keys or keys[-1] in self._prompts:
            return True
        if self.blocks + len(keys) > MAX_PUBLISHED_BLOCKS:
            return False
        trail = self._prompts[keys[-1]] = Trail(keys, 0, len(keys))
        self._runs.add(trail, length(self._runs.path(keys)), len(keys), None)
        self.blocks += len(keys)
        return True

    def remove(self, keys: ContentKeys) -> None:
        """Blocks that another published prompt also begins with stay public."""
        if keys and keys[-1] in self._prompts:
            del self._prompts[keys[-1]]
            self.blocks -= len(keys)
            self._runs = Runs()
            for trail in self._prompts.values():
                prompt = trail.fingerprints()
                self._runs.add(trail, length(self._runs.path(prompt)), len(prompt), None)

    def override(self, keys: ContentKeys, placement: Placement) -> Placement:
        public = length(self._runs.path(keys)) if self.blocks else 0
        if not public:
            return placement
        later = [grant for grant in placement.grants if grant.stop > public]
        return placement._replace(grants=[Grant(public, PUBLIC), *later])
