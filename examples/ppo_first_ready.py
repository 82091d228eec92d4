"""PPO on CartPole in one file, acting for whichever environments are ready first.

    python examples/ppo_first_ready.py

Environments take different numbers of steps in a rollout. So each step is linked to the same environment's
next one, and advantages follow those links.
"""

from collections import deque
from functools import partial

import gymnasium
import numpy as np
import torch
from torch import nn

import ringfeed

ENVS, BATCH_SIZE, BATCHES_IN_ROLLOUT, MOST_ROLLOUTS = 32, 16, 64, 300
EPOCHS, MINIBATCH, LEARNING_RATE, CLIP = 10, 256, 1e-3, 0.2
GAMMA, LAMBDA, SOLVED = 0.99, 0.95, 475


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    makers = [partial(gymnasium.make, "CartPole-v1")] * ENVS
    envs = ringfeed.VectorEnv(makers, batch_size=BATCH_SIZE, restart=True)
    actor, critic = network(2), network(1)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, eps=1e-5)

    # What each environment was last given. An action for one whose episode has ended only resets it.
    last_seen, last_action, last_log_probability = (
        torch.zeros(ENVS, 4),
        torch.zeros(ENVS).long(),
        torch.zeros(ENVS),
    )
    is_playing, totals, returns = torch.zeros(ENVS).bool(), np.zeros(ENVS), deque[float](maxlen=32)

    envs.async_reset(seed=0)
    for rollout in range(1, MOST_ROLLOUTS + 1):
        # Collect steps. One is complete when its environment is next received, which may be a rollout later.
        parts = []
        for _ in range(BATCHES_IN_ROLLOUT):
            *results, infos = envs.recv()
            ids = torch.from_numpy(infos["env_id"]).long()
            seen, reward, terminated, truncated = map(torch.from_numpy, results)
            with torch.no_grad():
                policy = torch.distributions.Categorical(logits=actor(seen))
                action = policy.sample()
            envs.send(action.numpy(), infos["env_id"])

            ended = terminated | truncated
            step = (
                ids,
                last_seen[ids],
                last_action[ids],
                last_log_probability[ids],
                reward.float(),
                seen,
                terminated,
                ended,
            )
            parts.append([column[is_playing[ids]] for column in step])
            last_seen[ids], last_action[ids], last_log_probability[ids] = (
                seen,
                action,
                policy.log_prob(action),
            )
            is_playing[ids] = ~ended
            totals[ids] += reward.numpy()
            returns.extend(totals[ids[ended].numpy()])
            totals[ids[ended].numpy()] = 0
        ids, seen, action, log_probability, reward, next_seen, terminated, ended = map(
            torch.cat, zip(*parts, strict=True)
        )

        # Compute advantages backwards, with a running sum for each environment.
        with torch.no_grad():
            value = critic(seen).squeeze(1)
            surprise = reward + GAMMA * critic(next_seen).squeeze(1) * ~terminated - value
        following, backwards = [0.0] * ENVS, []
        for env, own, is_last in reversed(
            list(zip(ids.tolist(), surprise.tolist(), ended.tolist(), strict=True))
        ):
            following[env] = own + (0 if is_last else GAMMA * LAMBDA * following[env])
            backwards.append(following[env])
        advantage = torch.tensor(backwards[::-1])
        target = advantage + value
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

        # Learn.
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(ids)).split(MINIBATCH):
                policy = torch.distributions.Categorical(logits=actor(seen[rows]))
                ratio = (policy.log_prob(action[rows]) - log_probability[rows]).exp()
                gain = torch.min(ratio * advantage[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantage[rows])
                loss = 0.5 * (critic(seen[rows]).squeeze(1) - target[rows]).square().mean() - gain.mean()
                optimizer.zero_grad()
                loss.backward()
                for part in (actor, critic):
                    nn.utils.clip_grad_norm_(part.parameters(), 0.5)
                optimizer.step()

        mean, steps = float(np.mean(returns or [0])), rollout * BATCHES_IN_ROLLOUT * BATCH_SIZE
        print(f"{steps} steps: mean return {mean:.0f}{', solved' if mean >= SOLVED else ''}", flush=True)
        if mean >= SOLVED:
            break
    envs.close()


if __name__ == "__main__":
    main()
