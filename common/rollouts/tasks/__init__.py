"""The ways in which an episode makes its calls: one turn, tools and an environment, or the user's agent."""

from common.rollouts.tasks.task import Task
