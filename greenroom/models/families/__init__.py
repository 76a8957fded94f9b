"""The architectures that have a file of their own, by `model_type`. Each file has only what sets its family apart."""

from greenroom.models.families.bert import Bert, Roberta
from greenroom.models.families.granite import Granite, GraniteMoe
from greenroom.models.families.llama import Llama, Mistral
from greenroom.models.model import Model

FAMILIES: dict[str, type[Model]] = {
    "bert": Bert,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
