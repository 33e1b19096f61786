"""Run in the official environment: transformers' beam search, as Tag2Text calls it, over tables of logits."""

from official_runner import hide_host_packages

hide_host_packages()
import torch  # noqa: E402
import transformers  # noqa: E402


class Lookup(transformers.PreTrainedModel, transformers.GenerationMixin):
    def __init__(self, table):
        super().__init__(transformers.PretrainedConfig(vocab_size=table.shape[-1]))
        self.table = torch.nn.Parameter(table)

    def prepare_inputs_for_generation(self, input_ids, **_):
        return {"input_ids": input_ids}

    def forward(self, input_ids, **_):
        items = torch.arange(len(input_ids)) // 3
        logits = self.table[items, input_ids.shape[1], input_ids.sum(dim=1) % self.table.shape[2]]
        return transformers.modeling_outputs.CausalLMOutputWithPast(logits=logits[:, None])


task = torch.load("task.pt")
options = {"max_length": 30, "min_length": 10, "num_beams": 3, "pad_token_id": 0, "use_cache": False}
answers = [
    Lookup(table).generate(torch.tensor([task["prompt"]] * len(table)), eos_token_id=task["end"], **options)
    for table in task["tables"]
]
torch.save(answers, "answers.pt")
