"""Taxi, with its action masks: clones an expert, improves on the clone with PPO, and exports it."""

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

import tf_policy_dists as tpd

DEMONSTRATIONS, TAXIS, STEPS, UPDATES, GAMMA = 100, 128, 32, 80, 0.95

keras.utils.set_random_seed(0)
env = gym.make("Taxi-v4")
state_input = tpd.inputs_for_space(env.observation_space)
mask_input = keras.Input((6,), name="action_mask")
# Taxi has only 500 states, so tables can hold the logits and the values.
logits = keras.layers.Embedding(500, 6)(state_input)
head = tpd.head_for_space(env.action_space, project=False)
outputs = {**head(logits, mask_input), "value": keras.layers.Embedding(500, 1)(state_input)[:, 0]}
policy = tpd.PolicyModel(keras.Model([state_input, mask_input], outputs))


def plan():
    """The expert's action in each state, by value iteration on the environment's own rules."""
    rules = np.array([[moves[a][0] for a in range(6)] for moves in env.unwrapped.P.values()])
    _, following, rewards, ends = rules.transpose(2, 0, 1)
    q_values = np.zeros((500, 6))
    for _ in range(30):
        q_values = rewards + GAMMA * (1 - ends) * q_values.max(1)[following.astype(int)]
    return q_values.argmax(1)


# 1. Clone the expert. Its few episodes miss many states, where the clone then gets lost.
expert, logged = plan(), []
for episode in range(DEMONSTRATIONS):
    (state, info), done = env.reset(seed=episode), False
    while not done:
        logged.append((state, info["action_mask"], expert[state]))
        state, _, done, _, info = env.step(expert[state])
states, masks, actions = map(np.array, zip(*logged, strict=True))
policy.compile(keras.optimizers.Adam(0.05), entropy_bonus=0.01)
history = policy.fit([states, masks], actions, epochs=4, verbose=0).history
print(f"The clone repeats {history['accuracy'][-1]:.0%} of the expert's actions")
print(f"The clone earns a mean return of {tpd.evaluate(policy, env, 50, seed=1000).mean():.1f}")

# 2. Improve it with PPO.
envs = gym.make_vec("Taxi-v4", TAXIS)
optimizer = keras.optimizers.Adam(0.1)
act, critic = tf.function(policy), keras.Model(state_input, outputs["value"])


@tf.function(reduce_retracing=True)
def train_step(state, mask, raw_sample, old_log_prob, advantage, target):
    with tf.GradientTape() as tape:
        distribution = policy.distribution([state, mask])
        log_prob = distribution.raw_log_prob(raw_sample)
        loss = tf.reduce_mean(
            tpd.losses.clipped_surrogate(log_prob, old_log_prob, advantage)
            + 0.5 * tpd.losses.value_loss(critic(state), target)
            - 0.1 * distribution.entropy()
        )
    optimizer.apply(tape.gradient(loss, policy.trainable_weights), policy.trainable_weights)


(state, info), has_ended = envs.reset(seed=0), np.zeros(TAXIS, bool)
for _ in range(UPDATES):
    rollout = []
    for _ in range(STEPS):
        out = act([state, info["action_mask"]])
        step = [state, info["action_mask"], out["raw_sample"], out["total_log_probs"][:, 0]]
        state, reward, terminated, truncated, info = envs.step(out["sample"].numpy())
        # A vector environment spends the step after an episode on its reset: no real transition.
        rollout.append((*step, out["value"], reward, terminated, truncated, ~has_ended))
        has_ended = terminated | truncated
    *steps, values, rewards, terminated, truncated, is_real = map(
        np.array, zip(*rollout, strict=True)
    )
    next_values = np.concatenate([values[1:], [act([state, info["action_mask"]])["value"]]])
    advantages = tpd.losses.generalized_advantages(
        rewards, values, next_values, terminated, truncated, GAMMA, lambd=0.8
    ).numpy()
    batch = [column[is_real] for column in (*steps, advantages, values + advantages)]
    for _ in range(6):
        train_step(*batch)

# 3. Export it, and act from the export.
path = tpd.export_saved_model(policy, "saved_models/taxi_example")
export, total = tpd.load_policy(path), 0.0
for episode in range(50):
    (state, info), done = env.reset(seed=1000 + episode), False
    while not done:
        action = export.act(state, info["action_mask"], deterministic=True)
        assert info["action_mask"][action]
        state, reward, terminated, truncated, info = env.step(action)
        total, done = total + reward, terminated or truncated
print(f"The export at {path} earns a mean return of {total / 50:.1f}")
