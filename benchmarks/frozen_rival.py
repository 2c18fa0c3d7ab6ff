"""The rival that takes twenty lines: frozen DINOv2 features, and a tuned SVM or regression."""

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from polyvote.common.files import hash_file
from polyvote.images.preprocessing import Preprocessing
from polyvote.training.networks.pretrained import PRETRAINED, fetch_weights

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # it has no time limit, so any will do
PREPROCESSING = Preprocessing(height=224, width=224)
CLASSIFIERS = [
    {
        "classifier": [LogisticRegression(max_iter=1000)],
        "classifier__alpha": [1e3, 100, 10, 1, 0.1],
    },
    {"classifier": [SVC()], "classifier__C": [1, 3, 10, 30, 100]},
]


@torch.inference_mode()
def features(backbone, samples, folder):
    """The class token beside the mean of the patches. `folder` keeps them for later runs."""
    (folder := folder / backbone).mkdir(parents=True, exist_ok=True)
    places = {sample.path: folder / f"{hash_file(sample.path)}.npy" for sample in samples}
    missing = [path for path, place in places.items() if not place.exists()]
    if missing:
        torch.backends.cudnn.allow_tf32 = False
        known = PRETRAINED[backbone]
        pinned = {"file": str(fetch_weights(known.hub_id))}
        network = timm.create_model(known.model, True, pretrained_cfg_overlay=pinned, img_size=224)
        network.eval().to(DEVICE)
    for batch in (missing[start : start + 8] for start in range(0, len(missing), 8)):
        pixels = np.stack([PREPROCESSING.decode(path.read_bytes()) for path in batch])
        images = torch.from_numpy(PREPROCESSING.normalise(pixels)).to(DEVICE)
        tokens = network.forward_features(images)
        pooled = torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1).cpu().numpy()
        for path, row in zip(batch, pooled, strict=True):
            np.save(places[path], row)
    return np.stack([np.load(places[sample.path]) for sample in samples])


def classify(backbone, learn, test, folder):
    """It learns from every image, with no time limit. Cross-validation chooses the classifier."""
    pipeline = Pipeline([("scale", StandardScaler()), ("classifier", SVC())])
    search = GridSearchCV(pipeline, CLASSIFIERS, cv=StratifiedGroupKFold(5))
    groups = [sample.group or str(sample.path) for sample in learn]
    search.fit(features(backbone, learn, folder), [each.label for each in learn], groups=groups)
    return search.predict(features(backbone, test, folder)).tolist(), str(
        search.best_estimator_[-1]
    )
