"""A module that logs two losses, and says nothing of which one counts."""

import digits
import torch.nn.functional as F


class Classifier(digits.Classifier):
    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        penalty = logits.square().mean()
        self.log_dict({"val_total_loss": F.cross_entropy(logits, batch[1]) + penalty, "val_kl_loss": penalty})

    def configure_optimizers(self):
        return super().configure_optimizers()["optimizer"]
