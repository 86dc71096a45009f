"""A task that honours `predict.top_k`, and has a key of its own in that section."""

from odd_tasks import FromDataset


class Sampling(FromDataset):
    predict_keys = ("top_k",)

    def predict(self, batch):
        options = self.config.predict
        return {"a": [f"{options.top_k} of {options.beams}"] * len(batch[0])}
