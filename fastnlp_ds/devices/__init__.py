"""The only place that knows cuda from npu from cpu."""
