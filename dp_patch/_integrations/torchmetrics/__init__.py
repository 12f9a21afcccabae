"""torchmetrics on replicas. An exact call needs none of this."""
