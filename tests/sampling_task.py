"""A task as it could be written for the first release, in which `predict` was no section of samestep's."""

from odd_tasks import FromDataset


class Sampling(FromDataset):
    def predict(self, batch):
        options = self.config.predict
        return {name: [f"{options.top_k} of {options.beams}"] * len(batch[0]) for name in options.columns}
