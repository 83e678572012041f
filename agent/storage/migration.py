"""What an earlier format stored, as the current one would have."""

import math
from typing import Any

import torch

from steadydream import settings
from steadydream.behavior.critic import Critic
from steadydream.behavior.objectives import DiscreteObjective
from steadydream.envs.spaces import Spaces
from steadydream.modes import default_modes
from steadydream.world.history import MOST_ENTRIES
from steadydream.world.latents import LEAST_EXTENT
from steadydream.world.scaling import RECURRENCES
from steadydream.world.stochastic import Stochastic

FORMAT, OLDEST_FORMAT = 10, 2
# How earlier formats behaved, in the settings that formats 4 to 10 added
EARLIER_DEFAULTS: settings.Flat = {
    "model.history": None,
    "model.history_decay": 0.93,
    "model.layer_norm": True,
    "model.optimizer": "adam",
    "model.readout": "linear",
    "model.linear_plant": False,
    "model.ridge": 0.0,
    "behavior.memory_decay": 0.0,
    "model.keypoints": 0,
    "behavior.exploration": 0.0,
    "behavior.caution": 0.0,
    "behavior.imitation": 0.0,
    "behavior.reference": False,
}
# These configured the state-value learner of formats 2 to 9. Those that still exist take today's defaults.
DELETED_IN_10 = (
    *(f"behavior.{name}" for name in ("curiosity", "dream_noise", "gradient", "greedy", "min_horizon")),
    *(f"behavior.{name}" for name in ("softness", "temperature", "view_stretch")),
)
RESET_IN_10 = (
    *(f"behavior.{name}" for name in ("lam", "slow_rate", "replay_value", "critic_lr")),
    "model.critics",
)
MAX_WARMUP_UPDATES = 500
NO_EVALUATION_ENV: settings.Flat = {"eval.env": None, "eval.env_kwargs": {}}
RAMP_BOOST_BEFORE_5 = 4
RENAMED_IN_4 = {
    "world.senses.encoders.": "world.encoder.parts.",
    "world.senses.decoders.": "world.decoder.parts.",
    "world.senses.posterior.": "world.posterior.",
    "world.senses.standardizer.": "world.encoder.standardizer.",
    "world.senses.image_standardizer.": "world.encoder.image_standardizer.",
    "world.rssm.change.": "world.rssm.prior_net.",
    "world.rssm.pool.": "world.rssm.core.pool.",
}


def upgrade_settings(flat: settings.Flat) -> settings.Flat:
    """Those of format 2. It knew no masks, and its default of 10 evaluation envs said nothing about the env."""
    return flat | {"action_masks": False} | ({"eval.envs": None} if flat.get("eval.envs") == 10 else {})


def complete_settings(flat: settings.Flat) -> settings.Flat:
    """A stored run's, with those that its format lacked, and without those that were deleted since."""
    peak = RAMP_BOOST_BEFORE_5 / flat.get("steps_per_update", 12)  # a comparison lacks those that it varies
    completed = EARLIER_DEFAULTS | {"ramp_peak": peak} | NO_EVALUATION_ENV | flat
    return {name: value for name, value in completed.items() if name not in DELETED_IN_10}


def upgrade_checkpoint(data: dict[str, Any]) -> dict[str, Any]:
    """It also gets `stored_settings`, which are its settings before the upgrade."""
    data["stored_settings"] = data["config"] = settings.flatten(data["config"])
    if data["format"] == FORMAT:
        return data
    if data["format"] < 3:
        data["config"] = upgrade_settings(data["config"])
        data["training"]["envs"] = {0: data["config"]["env"]}
    if data["format"] < 6:
        data["training"]["origin"] = {}
    data["config"] = complete_settings(data["config"])
    data["policy"] = _upgrade_weights(data["policy"], data)
    data["config"] = _upgrade_learner_settings(data)
    data["policy"] = _replace_learner(data["policy"], data)
    if "agent" in (training := data["training"]):  # best.pt has only the policy
        training["agent"] = _replace_learner(_upgrade_weights(training["agent"], data), data)
        training["moments"] = {"model": training["moments"]["model"]}
    return data


def _upgrade_learner_settings(data: dict[str, Any]) -> settings.Flat:
    """The discount and the length of the history keep the values that the run had."""
    flat, spaces = {k: v for k, v in data["config"].items() if k not in RESET_IN_10}, Spaces.rebuild(data["spaces"])
    config = settings.build(flat)
    if data["policy"]["world.has_ended"]:
        flat["behavior.view"] = round(config.behavior.view * data["stored_settings"].get("behavior.view_stretch", 1))
    record_size = Stochastic(config.model, spaces.observation).direct + spaces.action.size
    if config.model.history is None and record_size > MOST_ENTRIES:
        flat["model.history"] = 1
    return flat


def _replace_learner(weights: dict[str, torch.Tensor], data: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Keep the world model and the actor, and add an untrained action-value critic that warms up before the actor."""
    config, action = settings.build(data["config"]), Spaces.rebuild(data["spaces"]).action
    bonus_fraction = weights.get("entropy_bonus.share", torch.ones(()))
    weights = {name: value for name, value in weights.items() if name.startswith(("world.", "actor.", "discount."))}
    for name in ("actor.net.output.weight", "actor.net.output.bias"):  # sampling divided the logits by the softness
        continuous, logits = weights[name].tensor_split([2 * action.continuous])
        weights[name] = torch.cat([continuous, logits / data["stored_settings"].get("behavior.softness", 1)])
    feature_size = weights["actor.net.hidden.0.weight"].shape[1]
    memory_size = feature_size - Stochastic(config.model, Spaces.rebuild(data["spaces"]).observation).size
    with default_modes(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        critic = Critic(feature_size, memory_size, action, config)
        critic.warmup_updates.fill_(min(MAX_WARMUP_UPDATES, data["training"]["counters"].get("updates", math.inf)))
        return (
            weights
            | critic.state_dict(prefix="critic.")
            | DiscreteObjective(config.behavior).state_dict(prefix="discrete_objective.")
            | {"continuous_objective.bonus_fraction": bonus_fraction, "target_errors": torch.zeros(2)}
        )


def _upgrade_weights(weights: dict[str, torch.Tensor], data: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Their order has not changed, so the optimiser's flat moments still fit."""
    if data["format"] < 3:
        # The largest rewards were not kept. These are as large as any can have been, and give the same scale.
        squares = weights["world.reward_scale.squares"]
        weights["world.reward_scale.largest"] = (squares / RECURRENCES).sqrt().repeat(RECURRENCES)
        weights["world.reward_scale.squares"] = torch.zeros_like(squares)
    if data["format"] < 4:
        weights = _renamed(weights, RENAMED_IN_4)
        # The range of the data was not kept. Four standard deviations stand in for it, within the space.
        shift, scale = (weights[f"world.encoder.standardizer.{name}"] for name in ("shift", "scale"))
        low, high = torch.tensor(Spaces.rebuild(data["spaces"]).observation.limits())
        inside = (low <= shift) & (shift <= high)
        least, most = shift - 4 * scale, shift + 4 * scale
        weights["world.encoder.standardizer.least"] = torch.where(inside, least.maximum(low), least)
        weights["world.encoder.standardizer.most"] = torch.where(inside, most.minimum(high), most)
        if data["config"]["model.latent"] == "gaussian":
            weights["world.rssm.stochastic.learned.extent"] = torch.tensor(LEAST_EXTENT)
    if data["format"] < 5:
        weights = _renamed(weights, {"world.reward.": "world.reward_head."})
        weights["world.reward_scale.powers"] = weights.pop("world.reward_scale.squares")
        weights["world.reward_scale.ranges"] = torch.tensor([[-torch.inf] * 2, [torch.inf] * 2])  # they were not kept
        weights["world.has_ended"] = torch.tensor(True)
        weights["world.encoder.standardizer.is_whole"] = torch.zeros_like(
            weights["world.encoder.standardizer.shift"]
        ).bool()
        if (low := weights.get("world.rssm.stochastic.continuous.low")) is not None:
            weights["world.rssm.stochastic.continuous.unit"] = torch.zeros_like(low)
    return weights


def _renamed(weights: dict[str, torch.Tensor], names: dict[str, str]) -> dict[str, torch.Tensor]:
    for old, new in names.items():
        weights = {name.replace(old, new): value for name, value in weights.items()}
    return weights
