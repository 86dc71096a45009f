"""A task as it could be written for the first release, in which `predict` was no section of samestep's.

It has taken the upgrade step: it lists the keys of that section that it reads itself.
"""

from odd_tasks import FromDataset


class Sampling(FromDataset):
    predict_keys = ("top_k", "columns")

    def predict(self, batch):
        options = self.config.predict
        return {name: [f"{options.top_k} of {options.beams}"] * len(batch[0]) for name in options.columns}
