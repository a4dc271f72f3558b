"""The one training loop, behind `arbor.train`, `arbor train`, the demo and `ArborGRPO`."""
