import torch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
