"""Time Ogive."""

import gymnasium as gym
from timing import finish_at, predicting, serve, specification

import ogive

given = specification()
given["settings"].setdefault("device", "cpu")
if "score" in given:
    from ogive.agent_state import AgentState

    run = AgentState.create_new(
        given["algo"], given["env"], {"log_interval": 250} | given["settings"]
    )
    run.learn(given["steps"], lambda _: not finish_at(run.history.scores, run.steps), plain=False)
else:
    settings = {"total_steps": 10**6, "compilation_cache": False} | given["settings"]
    agent = ogive.Agent(given["algo"], given["env"], **settings)
    if given["predict"]:
        serve(predicting(agent, gym.make(given["env"]).reset(seed=0)[0]))
    else:
        serve(lambda steps: agent.learn(steps).steps)
