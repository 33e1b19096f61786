"""Run as a script, with pytorch-fid and open_clip on the path: `JOB ARGUMENTS.json RESULT.npz`."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import scipy.linalg
import torch
from PIL import Image


def distance(first, second):
    from pytorch_fid import fid_score

    sqrtm = scipy.linalg.sqrtm  # pytorch-fid passes `disp`, which SciPy has deprecated
    with mock.patch("scipy.linalg.sqrtm", lambda m, disp=True: sqrtm(m) if disp else (sqrtm(m), None)):
        return fid_score.calculate_frechet_distance(*first, *second)


def frechet(features, statistics):
    rows, reference = np.load(features).astype(np.float64), np.load(statistics)
    return {"fid": distance((reference["mu"], reference["sigma"]), (rows.mean(0), np.cov(rows.T)))}


def inception(checkpoint, images):
    from pytorch_fid import fid_score, inception

    with mock.patch.object(inception, "load_state_dict_from_url", return_value=torch.load(checkpoint)):
        network = inception.InceptionV3()
    return {"features": fid_score.get_activations(images, network, batch_size=1, num_workers=0)}


def tokens(texts):
    import open_clip

    return {"ids": open_clip.tokenize(texts).numpy()}


def clip(checkpoint, images, captions):
    import open_clip

    with mock.patch("open_clip.openai.download_pretrained_from_url", return_value=checkpoint):
        network, _, preprocess = open_clip.create_model_and_transforms("ViT-B/32", pretrained="openai")
    network.eval()
    seen = torch.cat([network.encode_image(preprocess(Image.open(path))[None]) for path in images])
    read = torch.cat([network.encode_text(open_clip.tokenize([caption])) for caption in captions])
    return {"scores": 100 * torch.cosine_similarity(seen, read).numpy()}


if __name__ == "__main__":
    job = {job.__name__: job for job in (frechet, inception, tokens, clip)}[sys.argv[1]]
    with torch.no_grad():
        np.savez(sys.argv[3], **job(**json.loads(Path(sys.argv[2]).read_text())))
