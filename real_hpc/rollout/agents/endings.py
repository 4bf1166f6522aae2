"""Fills in the trajectory of an episode whose agent has returned or failed."""

from real_hpc.core.config import Config
from real_hpc.core.errors import warn
from real_hpc.rewards.functions import error_score
from real_hpc.rollout.agents.conversation import Conversation
from real_hpc.rollout.agents.exchanges import Segment, segments_of, write_messages, write_tokens
from real_hpc.rollout.episodes import Episode
from real_hpc.user_code.pool import Outcome


class Endings:
    def __init__(self, config: Config, stop_token: int) -> None:
        self._config = config
        self._stop_token = stop_token
        self._has_warned = False

    def write(self, episode: Episode, conversation: Conversation, outcome: Outcome) -> list[Segment]:
        """Returns the segments that the trajectory has got."""
        trajectory = episode.trajectory
        # Timing may decide which of its requests were refused, so a too long episode keeps none.
        segments = [] if conversation.is_too_long else segments_of(list(conversation.exchanges.values()))
        write_tokens(trajectory, segments)
        trajectory.history = []
        trajectory.has_ended = True
        trajectory.is_truncated = conversation.is_truncated or conversation.is_too_long
        if conversation.is_too_long:
            self._drop(episode)
            return []
        if segments:
            write_messages(trajectory, segments)
        else:
            trajectory.insert([self._stop_token])  # A response must have a token.
        if outcome.timed_out:
            self._fail(episode, "timed_out", self._hang_text())
        elif outcome.error or not segments:
            self._fail(episode, "failed", outcome.error or "it never got a reply from the model")
        else:
            trajectory.reward = outcome.result["reward"]
            trajectory.attributes = outcome.result["details"]
        return segments

    def _drop(self, episode: Episode) -> None:
        episode.trajectory.drop(self._stop_token)
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"an episode for {episode.place} has over agent.max_tokens={self._config.episode_tokens} "
                "tokens in all its segments, so it is neither scored nor trained; tools/dropped counts these"
            )

    def _hang_text(self) -> str:
        seconds = self._config.agent.timeout_seconds
        text = f"it neither asked the model nor ended for {seconds:g} s (agent.timeout_seconds)"
        if self._config.rollout.round_tokens:
            text += ". It may need a lock or a connection that an agent holds until the next round"
        return text

    def _fail(self, episode: Episode, problem: str, cause: str) -> None:
        episode.trajectory.reward = cause
        episode.trajectory.problems.append(problem)
        name = self._config.episode_reward_name
        error_score(self._config.reward, f"the agent {name} failed on {episode.place}: {cause}")
