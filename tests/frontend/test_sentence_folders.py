"""Folders that sentence-transformers saved, in its present layout and earlier ones, against that library."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, BertTokenizer

from greenroom import PoolingParams, RequestError, SamplingParams
from greenroom.engine.scheduler import Scheduler
from greenroom.errors import ConfigError, GreenroomError
from greenroom.frontend.requests import Options, RequestMaker
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.frontend.vectors import VectorJob
from tests.models_for_tests import TINY
from tools.in_process import Engine, request_of

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", ":", "Rivers", "rivers", "run", "down", "λογοσ"]
TEXTS = ["Rivers run down", "run", "ΛΟΓΟΣ [SEP] rivers", "down Rivers run " * 9]
PROMPT = {"prompts": {"query": "query : ", "other": "run "}, "default_prompt_name": "query"}
ALL_MODES = ["lasttoken", "weightedmean", "cls", "mean_sqrt_len_tokens", "max", "mean"]
WIDTH = TINY["hidden_size"]


class Served:
    """The front end's part and a rank's, in this process."""

    def __init__(self, folder, **settings):
        self._engine = engine = Engine(folder, **settings)
        self._maker = RequestMaker(engine.config, engine.info, Tokenizer(engine.info.tokenizer_folder))

    def vectors(self, texts, task="embed", **params):
        job = VectorJob(self._maker, task, PoolingParams(**params), Options())
        return job.vectors(self._run(job.request(texts, "input")))

    def scores(self, query, texts, **params):
        job = VectorJob(self._maker, "score", PoolingParams(**params), Options())
        return job.scores(self._run(job.score_request(query, texts, "documents")))

    def _run(self, request):
        config, runner = self._engine.config, self._engine._runner
        scheduler, extras = Scheduler(config, self._engine.info.cache_groups, None), {}
        for key, prompt in enumerate(request.prompts):
            scheduler.add("", request_of(key, list(prompt.tokens), 1, SamplingParams()))
        while plan := scheduler.plan(config.max_num_batched_tokens, 1.0):
            outputs = scheduler.complete(runner.sample(runner.forward(plan)).result())
            extras |= {output.id: output.extra for output in outputs.get("", [])}
        return [SimpleNamespace(extra=extras[key]) for key in sorted(extras)]


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=5e-5)


def write_base(folder, family="bert", kind=AutoModel, tokenizer=None, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "max_position_embeddings": 48, "pad_token_id": 0}
    kind.from_config(AutoConfig.for_model(family, **TINY | sizes | settings)).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    BertTokenizer(vocabulary, do_lower_case=False, **tokenizer or {}).save_pretrained(folder)
    return str(folder)


def write(folder, *modules, family="bert", tokenizer=None, **settings):
    transformer = Transformer(write_base(folder / "base", family, tokenizer=tokenizer))
    modules = modules or [Pooling(WIDTH)]
    SentenceTransformer(modules=[transformer, *modules], device="cpu", **settings).save(
        str(folder / "saved"), create_model_card=False
    )
    return folder / "saved"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def check(folder):
    served, oracle = Served(folder), SentenceTransformer(str(folder), device="cpu")
    expected = oracle.encode(TEXTS)
    vectors = served.vectors(TEXTS, truncate_prompt_tokens=-1)
    close(vectors, expected)
    assert (served.vectors(TEXTS[1:2]) == vectors[1]).all()
    close(
        served.scores(TEXTS[0], TEXTS[1:], truncate_prompt_tokens=-1), oracle.similarity(expected[:1], expected[1:])[0]
    )
    return served, oracle


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_default_prompt_with_every_pooling_mode(tmp_path, family, include_prompt):
    check(write(tmp_path, Pooling(WIDTH, ALL_MODES, include_prompt), family=family, **PROMPT))


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_last_token_of_prompts_that_do_not_fit_in_one_step(tmp_path, family):
    folder = write(tmp_path, Pooling(WIDTH, "lasttoken"), family=family)
    close(Served(folder).vectors(TEXTS[-1:] * 3), SentenceTransformer(str(folder)).encode(TEXTS[-1:] * 3))


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_similarities_of_vectors_that_are_cut_after_normalizing(tmp_path, similarity):
    folder = write(tmp_path, Pooling(WIDTH), Normalize(), truncate_dim=20, similarity_fn_name=similarity)
    served, oracle = check(folder)
    close(served.vectors(TEXTS, dimensions=30), oracle.encode(TEXTS, truncate_dim=30, normalize_embeddings=True))


def test_a_pad_token_in_robertas_text_takes_no_position(tmp_path):
    folder = write(tmp_path, family="roberta")
    texts = ["run [PAD] down", "Rivers [PAD] [PAD] run down [PAD]", "rivers run"]
    close(Served(folder).vectors(texts), SentenceTransformer(str(folder), device="cpu").encode(texts))


def test_a_step_that_is_shorter_than_the_models_texts_is_said_at_the_start(tmp_path, caplog):
    assert Engine(write(tmp_path), max_num_batched_tokens=32).info.max_len == 32
    assert "limited to 32 tokens, not 48" in caplog.text


def test_an_early_layout(tmp_path):
    """It has the transformer in a subfolder, and flags for the modes, which are not in the library's order."""
    write_base(tmp_path / "0_Transformer", tokenizer={"truncation_side": "left"})
    (tmp_path / "1_Pooling").mkdir()
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True, "pooling_mode_cls_token": False}
    modules = [
        {"idx": index, "name": str(index), "path": f"{index}_{name}", "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(["Transformer", "Pooling"])
    ]
    files = {
        "config.json": {"__version__": "0.3.2"},
        "modules.json": modules,
        "0_Transformer/sentence_roberta_config.json": {"max_seq_length": 13, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": WIDTH} | flags,
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    edit_json(tmp_path / "0_Transformer" / "tokenizer_config.json", truncation_side="left")
    check(tmp_path)


@pytest.mark.parametrize("token_types", [["token_type_ids"], []])
def test_a_cross_encoder_with_a_prompt_and_an_activation(tmp_path, token_types):
    tokenizer = {"model_input_names": ["input_ids", "attention_mask", *token_types]}
    base = write_base(
        tmp_path / "base",
        "bert",
        AutoModelForSequenceClassification,
        tokenizer,
        num_labels=1,
        problem_type="regression",
    )
    CrossEncoder(base, device="cpu", **PROMPT).save(str(tmp_path / "saved"), create_model_card=False)
    expected = CrossEncoder(str(tmp_path / "saved"), device="cpu").predict([(TEXTS[0], text) for text in TEXTS])
    close(Served(tmp_path / "saved").scores(TEXTS[0], TEXTS), expected)


def test_a_reward_model_reads_the_last_token_that_is_not_padding(tmp_path):
    """Trainers often pad with the token that ends each text."""
    folder = write_base(tmp_path, "llama", AutoModelForSequenceClassification, pad_token_id=WORDS.index("[SEP]"))
    inputs = BertTokenizer.from_pretrained(folder)(TEXTS[0], return_tensors="pt").input_ids
    expected = AutoModelForSequenceClassification.from_pretrained(folder)(inputs).logits.detach()
    close(Served(folder).vectors(TEXTS[:1], "classify", use_activation=False), expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification])
def test_nan_is_an_error_for_the_texts_that_meet_it(tmp_path, kind, value):
    write_base(tmp_path, "bert", kind, num_labels=1)
    weights = load_file(tmp_path / "model.safetensors")
    next(weight for name, weight in weights.items() if "word_embeddings" in name)[WORDS.index("down"), 3] = value
    save_file(weights, tmp_path / "model.safetensors")
    served, task = Served(tmp_path), "embed" if kind is AutoModel else "classify"
    for ask in (lambda: served.vectors(["run", "down"], task), lambda: served.scores("run", ["down"])):
        with pytest.raises(GreenroomError, match="NaN or infinity") as caught:
            ask()
        assert not isinstance(caught.value, RequestError)
    assert served.vectors(["run"], task).all()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write(tmp_path_factory.mktemp("plain"), Pooling(WIDTH, include_prompt=False), Normalize(), **PROMPT)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config_sentence_transformers.json", {"default_prompt_name": "passage"}, "default_prompt_name 'passage'"),
        ("config_sentence_transformers.json", {"truncate_dim": 0}, "truncate_dim"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 5}}}, "processing_kwargs"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": True}}, "add_eos_token in tokenizer_args"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "other than the sentence_embedding"),
        ("config.json", {"model_type": "mpnet", "architectures": ["MPNetModel"]}, "mpnet .* it is an encoder"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(plain, tmp_path, file, changes, cause):
    folder = shutil.copytree(plain, tmp_path / "model")
    edit_json(folder / file, **changes)
    with pytest.raises(ConfigError, match=cause):
        Served(folder)


def test_other_modules_are_refused_even_under_a_known_name(plain, tmp_path):
    with pytest.raises(ConfigError, match="module Dense"):
        Served(write(tmp_path, Pooling(WIDTH), Dense(WIDTH, 8)))
    folder = shutil.copytree(plain, tmp_path / "model")
    first, *others = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first | {"type": "custom_st.Transformer"}, *others]))
    with pytest.raises(ConfigError, match=r"module custom_st\.Transformer"):
        Served(folder)


def test_inputs_that_leave_the_prompts_length_in_doubt_are_refused(plain):
    served = Served(plain)
    with pytest.raises(RequestError, match="no token after the model's prompt"):
        served.vectors([[2, 5, 6]])
    with pytest.raises(RequestError, match="special tokens"):
        served.vectors(["run"], add_special_tokens=False)
