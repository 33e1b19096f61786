import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from genbench.core.records import Generation, Sample, Settings
from genbench.models import listing, profiles
from genbench.models.base import Chunk, Placement
from genbench.models.kernels import networks
from genbench.models.llm.family import LanguageModel
from genbench.run import memory

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments.city }}{% endfor %}\n{% endfor %}>"
)
PROMPTS = ["Hello", "A much longer prompt than the other one", "Why?"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, letters = tmp_path_factory.mktemp("llama"), sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE).save_pretrained(
        path
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=256, max_position_embeddings=128, initializer_range=0.5, **sizes
    )
    network = transformers.LlamaForCausalLM(config)
    network.generation_config = transformers.GenerationConfig(
        do_sample=True, temperature=5.0, repetition_penalty=9.0, eos_token_id=list(range(0, 256, 12))
    )
    network.save_pretrained(path)
    return path


def family(folder, **generation):
    chosen = Generation(**{"max_tokens": 12} | generation)
    return LanguageModel(Settings(workload="text", family="llm", model=str(folder), generation=chosen))


@pytest.mark.parametrize("template", ["chat", "none"])
def test_a_batch_streams_the_greedy_tokens_that_each_prompt_gets_alone(folder, template):
    model = family(folder, template=template)
    engine, waiting = model.load(Placement("cpu")), []
    requests = [model.request(Sample(index=n, inputs={"prompt": one})) for n, one in enumerate(PROMPTS)]
    waiting += [[], requests]
    events = list(engine.run(lambda running: waiting.pop()))
    for request in requests:
        *chunks, output = (event for owner, event in events if owner is request)
        prompt, written = model.prompter(request.sample), []
        while len(written) < 12 and not engine.ends & set(written):
            scores = engine.network(torch.tensor([prompt + written])).logits[0, -1].detach()
            scores[[] if written else list(engine.ends)] = -torch.inf
            written.append(int(scores.argmax()))
        assert chunks == [Chunk(1, (token,)) for token in written]
        assert (list(output.token_ids), output.tokens) == (written, len(written))
        assert (output.cut_off, output.counts) == (
            written[-1] not in engine.ends,
            {"prompt_tokens": len(prompt)},
        )


def test_a_recorded_call_reaches_the_template_as_an_object(folder):
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    prompter = family(folder).prompter
    assert "Oslo" in prompter.tokenizer.decode(prompter(Sample(index=0, inputs={"messages": messages})))
    assert isinstance(call["function"]["arguments"], str)


@pytest.mark.parametrize("weights", ["real", "random"])
def test_a_folder_runs_by_its_name(genbench, folder, tmp_path, weights, empty_cache):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    options = ("--prompts", "prompts.txt", "--max-tokens", 12, "--scenario", "offline", "--weights", weights)
    run = genbench("text", "--model", folder, *options)
    assert (run.code, run.result["verdict"]) == (0, "ungated")
    assert run.result["performance"]["tokens_per_s"] > 0
    assert weights == "real" or run.result["performance"]["output_tokens"] == 36


@pytest.mark.parametrize(
    "options",
    [("--max-tokens", 127), ("--engine", "fast"), ("--template", "none", "--prompts", "chat.jsonl")],
)
def test_what_the_model_cannot_do_is_refused_before_it_loads(genbench, folder, tmp_path, options):
    (tmp_path / "chat.jsonl").write_text('{"system": "Be brief.", "prompt": "Hi"}')
    run = genbench("text", "--model", folder, "--max-tokens", 4, *options)
    assert (run.code, run.folder.exists()) == (2, False)


def test_an_8b_llama_is_sized_and_runs_on_the_meta_device(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_key_value_heads": 8} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = family(tmp_path, max_tokens=128).settings.replace(model=None, architecture=str(tmp_path))
    model = LanguageModel(settings.replace(dtype="bf16", batch_size=8))
    needs = memory.needs_of(model, profiles.load("text", "mini"))
    assert needs.parameters == {"": 8_030_261_248}
    assert 20e9 < memory.footprint(needs, model.settings).device_bytes < 24e9
    ids = torch.zeros(8, 800, dtype=torch.long, device="meta")
    output = networks.empty(model.kind, model.config)(input_ids=ids, logits_to_keep=1)
    assert output.logits.shape == (8, 1, 128256)


@pytest.mark.parametrize(
    ("kind", "saved"),
    [("bert", "BertForMaskedLM"), ("llama", "LlamaForSequenceClassification"), ("t5", "T5Model")],
)
def test_a_model_for_another_purpose_is_not_taken(tmp_path, kind, saved):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "architectures": [saved]}))
    assert LanguageModel.recognise(listing.read(str(tmp_path)), "reference") is None
