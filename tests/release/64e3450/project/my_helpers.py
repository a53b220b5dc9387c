import torch


def weighted(loss, labels, weight):
    return torch.where(labels == 0, weight * loss, loss).sum()
