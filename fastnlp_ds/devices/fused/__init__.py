"""The cards' fused kernels. Each is compared with the plain way on the card that runs it, before its first use."""
