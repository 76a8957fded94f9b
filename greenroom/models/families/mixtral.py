"""Mixtral: Mistral with experts."""

from greenroom.models.experts import Experts, experts_per_token, top_softmax
from greenroom.models.families.llama import Mistral
from greenroom.models.parts import linear


class Mixtral(Mistral):
    def mlp(self, block: str, layer: int) -> Experts:
        name, count, units = f"{block}.block_sparse_moe", self.config.num_local_experts, self.config.intermediate_size
        shapes = {"w1": (units, self.width), "w3": (units, self.width), "w2": (self.width, units)}
        experts = [
            [linear(f"{name}.experts.{expert}.{projection}", *shape) for projection, shape in shapes.items()]
            for expert in range(count)
        ]
        route = top_softmax(experts_per_token(self.config, count))
        return Experts(self.build, self.activation, linear(f"{name}.gate", count, self.width), route, experts)
