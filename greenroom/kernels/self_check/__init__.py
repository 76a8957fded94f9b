"""What happens at the first start on a kind of card: the Triton kernels are checked against torch's, and tuned."""
