"""A verifiers environment, packaged as published ones are. It asks for what Arbor must override."""

import verifiers.v1 as vf

__all__ = ["CityEnv", "CityTaskset"]


class CityData(vf.TaskData):
    city: str


class CityTaskConfig(vf.TaskConfig):
    tools: vf.ToolsetConfig = vf.ToolsetConfig()
    judge_in_code: bool = False


class CityTask(vf.Task[CityData, vf.State, CityTaskConfig]):
    @vf.reward(weight=2.0)
    async def right_city(self, trace: vf.Trace) -> float:
        return float(self.data.city in trace.last_reply)

    @vf.reward(weight=0.01)
    async def length(self, trace: vf.Trace) -> float:
        if self.config.judge_in_code:
            await vf.Judge().complete("Is this long?")
        return len(trace.last_reply)


class CityConfig(vf.TasksetConfig):
    size: int = 5
    task: CityTaskConfig = CityTaskConfig()


class CityTaskset(vf.Taskset[CityTask, CityConfig]):
    def load(self):
        for number in range(self.config.size):
            yield CityTask(CityData(prompt=f"Trip {number}: name a city.", city="Rome"), self.config.task)


class CityEnvConfig(vf.EnvConfig):
    traveller: vf.AgentConfig = vf.AgentConfig(
        runtime={"type": "prime"},
        model="another-model",
        client={"type": "eval", "base_url": "nowhere://"},
        retries={"rules": [{"message": "Connection", "max_retries": 1}]},
    )
    retries: vf.RetryConfig = vf.RetryConfig(max_retries=1)


class CityEnv(vf.Env[CityEnvConfig]):
    async def run(self, task, agents):
        await agents.traveller.run(task)
