"""The reward signal for each key under `reward_signals`."""

from tf_policy_dists.training.rewards.curiosity import CuriosityReward
from tf_policy_dists.training.rewards.gail import GailReward
from tf_policy_dists.training.rewards.learned_signal import LearnedSignal
from tf_policy_dists.training.rewards.reward_signal import ExtrinsicReward, RewardSignal
from tf_policy_dists.training.rewards.rnd import RndReward
from tf_policy_dists.training.settings import rewards as blocks
from tf_policy_dists.training.settings.section import check_name, check_subclass

REWARD_SIGNALS: dict[str, type[RewardSignal]] = {}


def register_reward_signal(
    name: str, signal: type[RewardSignal], settings: type[blocks.SignalSettings] | None = None
) -> None:
    """Lets settings turn on `signal` as `reward_signals: {name: {...}}`, in this process.

    A critic's outputs are those of our signals, and then yours by name. So their order doesn't
    depend on that of registration, or of the settings.

    Args:
        name: A new name, or one of your own to register anew.
        signal: A subclass of `RewardSignal`.
        settings: A subclass of `SignalSettings`, or for a `LearnedSignal` of
            `LearnedSignalSettings`, whose fields are the keys of the block. By default, that base.
    """
    check_name(name, REWARD_SIGNALS)
    check_subclass("signal", signal, RewardSignal)
    is_learned = issubclass(signal, LearnedSignal)
    base = blocks.LearnedSignalSettings if is_learned else blocks.SignalSettings
    check_subclass("settings", settings or base, base)
    blocks.register_signal_block(name, settings or base)
    REWARD_SIGNALS[name] = signal


register_reward_signal("extrinsic", ExtrinsicReward, blocks.ExtrinsicSettings)
register_reward_signal("curiosity", CuriosityReward, blocks.CuriositySettings)
register_reward_signal("gail", GailReward, blocks.GailSettings)
register_reward_signal("rnd", RndReward, blocks.RndSettings)
