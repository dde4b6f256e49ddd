"""PyTorch: `running` computes, `autograd` differentiates, and `graphs` is for torch.compile."""
