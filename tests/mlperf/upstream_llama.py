"""Runs a script of MLPerf's llama3.1-8b, unchanged: python upstream_llama.py SCRIPT ARGUMENTS...

Whatever it would download is given to it instead: its set from ARTICLES, a Parquet file, and NLTK's model from
NLTK_DATA. `evaluate.load("rouge")` fetches a wrapper of rouge-score from the Hub, for which a few lines stand in.
"""

import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import nltk
import pyarrow.parquet
import transformers  # before the stand-ins, which it would take for the libraries
from rouge_score import rouge_scorer

ROWS = pyarrow.parquet.read_table(os.environ["ARTICLES"]).to_pylist()  # before pandas has a stand-in


def compute(predictions, references, use_stemmer, use_aggregator):
    scorer = rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=use_stemmer)
    scores = [scorer.score(*pair) for pair in zip(references, predictions, strict=True)]
    return {kind: [one[kind].fmeasure for one in scores] for kind in scores[0]}


def load_dataset(*arguments, **options):
    return SimpleNamespace(
        shape=(len(ROWS), 3), map=lambda make, batched: {"text": [make(row)["text"] for row in ROWS]}
    )


def read_json(path):
    rows = json.loads(Path(path).read_text())
    return SimpleNamespace(
        **{key: SimpleNamespace(tolist=[row[key] for row in rows].copy) for key in rows[0]}
    )


assert transformers.AutoTokenizer and transformers.AutoModelForCausalLM
nltk.download = lambda name: True
sys.modules |= {
    "evaluate": SimpleNamespace(load=lambda name: SimpleNamespace(compute=compute)),
    "datasets": SimpleNamespace(load_dataset=load_dataset, concatenate_datasets=None, load_from_disk=None),
    "pandas": SimpleNamespace(read_json=read_json),
    "simplejson": json,
}
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
