"""An env's two spaces, with their codecs."""

from typing import Any, NamedTuple

import gymnasium as gym

from steadydream.envs.actions import ActionCodec
from steadydream.envs.observations import ObservationCodec
from steadydream.envs.tree import describe, is_equivalent, rebuild, reorder_keys


class Spaces(NamedTuple):
    observation: ObservationCodec
    action: ActionCodec

    @classmethod
    def of(cls, env: gym.Env[Any, Any], template: "Spaces | None" = None) -> "Spaces":
        """If the env's spaces are equivalent to a stored run's `template`, the codecs follow its key order."""
        observation, action = env.observation_space, env.action_space
        if template and not template.find_mismatch(env):
            observation = reorder_keys(observation, template.observation.space)
            action = reorder_keys(action, template.action.space)
        return cls(ObservationCodec(observation), ActionCodec(action))

    @classmethod
    def rebuild(cls, data: dict[str, Any]) -> "Spaces":
        return cls(ObservationCodec(rebuild(data["observation"])), ActionCodec(rebuild(data["action"])))

    def find_mismatch(self, other: Any) -> tuple[str, gym.Space[Any], gym.Space[Any]] | None:
        """Compare with an env or a dataset. Returns the first role that differs, with our space and the other's."""
        for role, codec in self._asdict().items():
            if not is_equivalent(codec.space, other_space := getattr(other, f"{role}_space")):
                return role, codec.space, other_space
        return None

    def describe(self) -> dict[str, Any]:
        return {"observation": describe(self.observation.space), "action": describe(self.action.space)}
