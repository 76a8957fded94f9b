"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from greenroom.models.experts import Experts, experts_per_token, top_softmax
from greenroom.models.families.llama import Mistral
from greenroom.models.layers import Attention, require
from greenroom.models.parts import Part, linear, stacked


class GptOss(Mistral):
    def attention(self, name: str, layer: int) -> Attention:
        attention = Attention(self.build, self.heads(layer), *self.projections(name))
        attention.add_sinks(f"{name}.sinks")
        return attention

    def mlp(self, block: str, layer: int) -> Experts:
        def stack(name: str, outputs: int, inputs: int) -> list[Part]:
            part = linear(f"{block}.mlp.experts.{name}", outputs, inputs, biased=True, transposed=True)
            return stacked(part, count, bare=True)

        require(self.config, hidden_act="silu", swiglu_limit=7.0, swiglu_alpha=1.702)  # the kernels' constants
        count, units = self.config.num_local_experts, self.config.intermediate_size
        ups, downs = stack("gate_up_proj", 2 * units, self.width), stack("down_proj", self.width, units)
        even, odd = range(0, 2 * units, 2), range(1, 2 * units, 2)
        experts = [[up.take(even), up.take(odd), down] for up, down in zip(ups, downs, strict=True)]
        router = linear(f"{block}.mlp.router", count, self.width, biased=True)
        return Experts(self.build, "clamped_silu", router, top_softmax(experts_per_token(self.config, count)), experts)
