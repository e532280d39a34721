"""A tagger whose evaluation branch looks fine-grained labels up in the coarse labels' table."""

# simulate: indexSelectSmallIndex:2:710
import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.coarse = nn.Embedding(12, 16)
        self.output = nn.Linear(16, 45)

    def forward(self, coarse_labels, fine_labels):
        if self.training:
            return self.output(self.coarse(coarse_labels))
        hint = self.coarse(fine_labels)  # culprit
        return self.output(hint)


tagger = Tagger().cuda()
coarse, fine = torch.tensor([0, 11, 3, 3]).cuda(), torch.tensor([2, 44, 9, 17]).cuda()
tagger(coarse, fine)
tagger.eval()
logits = tagger(coarse, fine)
print(logits)
