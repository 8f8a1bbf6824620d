"""Learns Taxi with an actor-critic that obeys the environment's own action masks."""

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

import tf_policy_dists as tpd

TAXIS, STEPS, DISCOUNT = 256, 1_000, 0.97

keras.utils.set_random_seed(0)
envs = gym.make_vec("Taxi-v4", TAXIS)
states, actions = int(envs.single_observation_space.n), int(envs.single_action_space.n)
state_input = keras.Input((), dtype="int32", name="observation")
mask_input = keras.Input((actions,), dtype="int8", name="action_mask")
# A table holds the logits, so the head needs no dense layer of its own.
logits = keras.layers.Embedding(states, actions)(state_input)
head = tpd.MultiCategoricalHead([actions], project=False)
actor = keras.Model([state_input, mask_input], head(logits, action_mask=mask_input))
critic = keras.Sequential([keras.layers.Embedding(states, 1), keras.layers.Reshape(())])
optimizer = keras.optimizers.Adam(0.05)
act = tf.function(lambda state, mask: actor([state, mask])["sample"][:, 0])


@tf.function(jit_compile=True)
def train_step(state, mask, action, reward, following, terminated, is_reset):
    goal = tf.cast(reward, tf.float32) + tf.where(terminated, 0.0, DISCOUNT * critic(following))
    with tf.GradientTape() as tape:
        distribution = head.distribution(actor([state, mask])["params"], mask)
        error = goal - critic(state)
        gain = tf.stop_gradient(error) * distribution.log_prob(action[:, None])
        losses = error**2 - gain - 0.6 * distribution.entropy()
        # A vector environment spends the step after an episode on its reset: no real transition.
        loss = tf.reduce_mean(tf.where(is_reset, 0.0, losses))
    weights = actor.trainable_weights + critic.trainable_weights
    optimizer.apply(tape.gradient(loss, weights), weights)


(state, info), is_reset, reward_sum, episodes = envs.reset(seed=0), np.zeros(TAXIS, bool), 0, 0
for step in range(1, STEPS + 1):
    mask = info["action_mask"]
    action = act(state, mask).numpy()
    following, reward, terminated, truncated, info = envs.step(action)
    train_step(state, mask, action, reward, following, terminated, is_reset)
    state, is_reset = following, terminated | truncated
    reward_sum, episodes = reward_sum + reward.sum(), episodes + is_reset.sum()
    if step % 250 == 0:
        print(f"step {step:4}: reward per episode {reward_sum / episodes:6.1f}")
        reward_sum = episodes = 0

path = tpd.export_saved_model(actor, "saved_models/taxi_example")
policy = tpd.load_policy(path)
(state, info), returns, playing = envs.reset(seed=1000), 0, np.ones(TAXIS, bool)
while playing.any():
    action = policy.act(state, info["action_mask"], deterministic=True)[:, 0]
    assert info["action_mask"][np.arange(TAXIS), action].all()
    state, reward, terminated, truncated, info = envs.step(action)
    returns, playing = returns + reward * playing, playing & ~(terminated | truncated)
print(f"The export at {path} earns a mean return of {returns.mean():.1f}")
