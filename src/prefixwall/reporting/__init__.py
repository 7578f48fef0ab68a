"""What the operator is told of requests: metrics, the usage log, the trace and alerts."""
